"""Image files that a Python caller lists."""

import numpy as np
import pytest
from PIL import Image

import compiler
import runtime
from runtime.cli import main
from runtime.errors import UserError

SPEC = """
    model pictures { input image: f32[3, 4, 4]; flatten; dense(2) }
    train { batch = 4; loss = cross_entropy; optimizer = sgd(lr=0.1) }
"""


def test_paths_are_read_as_the_commands_read_them(tmp_path):
    random, labels = np.random.default_rng(0), ["cat"] * 3 + ["dog"] * 3
    files = [tmp_path / "photos" / label / f"{i}.png" for i, label in enumerate(labels)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (9, 7, 3), np.uint8)).save(file)
    path, photos = str(compiler.build(SPEC, out=tmp_path / "a")), str(tmp_path / "photos")
    model = runtime.load(path)
    model.fit(files, labels, progress=False)
    assert main(["train", path, "--data", photos]) == 0
    assert main(["predict", path, "--data", photos, "-o", str(tmp_path / "p.npy")]) == 0
    scores = np.load(tmp_path / "p.npy")
    for given in (files, list(map(str, files))):
        np.testing.assert_array_equal(model.predict(given), scores)
    right = np.take(["cat", "dog"], scores.argmax(1)) == labels
    assert model.evaluate(files, labels)["accuracy"] == pytest.approx(right.mean())
    with pytest.raises(UserError, match="has 5 samples"):
        model.evaluate(files, labels[1:])
    with pytest.raises(UserError, match=r"absent\.png"):
        model.predict([tmp_path / "absent.png"])
