"""A model that listens, from the command line and in Python."""

import csv

import numpy as np
import pytest
import soundfile

import compiler
import runtime
from compiler.elaborate import read_network
from compiler.package.metadata import describe
from runtime.cli import main
from runtime.errors import UserError
from tests.data.sounds import tone, write

SPEC = """model pitch {
  input sound: f32[..1600]
  target kind: i32[]
  bands: log_mel(8000, 8)
  batch_norm; global_avg_pool
  pitch: dense(2)
  output pitch, bands
}
train { batch = 4; epochs = 20; loss = cross_entropy(pitch, kind); optimizer = adam(lr=0.05) }
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    for name, hertz in ("high", 2500), ("low", 300):
        for n, rate in enumerate([8000, 16000, 44100]):
            write(folder / "clips" / name / f"{n}.flac", tone(rate, 0.1 + n / 50, hertz), rate)
    (folder / "pitch.tvmnet").write_text(SPEC)
    artifact = compiler.build(folder / "pitch.tvmnet", folder / "pitch")
    assert main(["train", str(artifact), "--data", str(folder / "clips")]) == 0
    return artifact, sorted(folder.glob("clips/*/*"))


def test_python_takes_paths_and_arrays_alike(trained, tmp_path, caplog):
    artifact, paths = trained
    with runtime.load(artifact) as model:
        outputs = model.predict(paths)
        assert outputs["pitch"].argmax(axis=1).tolist() == [0, 0, 0, 1, 1, 1]
        assert [one.shape for one in outputs["bands"][:3]] == [(8, 11), (8, 13), (8, 15)]
        names = [path.parent.name for path in paths]
        assert model.evaluate(paths, names)["accuracy"] == 1
        for dtype in "float64", "int16":
            alone = model.predict([soundfile.read(paths[0], dtype=dtype)[0], np.zeros(5, dtype)])
            np.testing.assert_allclose(alone["pitch"][0], outputs["pitch"][0], rtol=1e-6)
        with pytest.raises(UserError, match="give such fractions, or int16"):
            model.predict([soundfile.read(paths[0], dtype="int32")[0]])
        for _ in range(2):
            model.predict([write(tmp_path / "long.wav", tone(seconds=1))])
        assert caplog.text.count("were cut to their first 0.2 s") == 1
        assert len(model.fit(paths, names, epochs=1, progress=False)) == 1


def test_predict_names_each_file(trained, tmp_path):
    artifact, paths = trained
    spec = tmp_path / "pitch.tvmnet"
    spec.write_text(SPEC.replace("output pitch, bands", "output pitch"))
    rebuilt = compiler.build(spec, tmp_path / "pitch", params=artifact)
    words = ["predict", rebuilt, "--data", paths[0].parents[1], "-o", tmp_path / "out.csv"]
    assert main([*map(str, words)]) == 0
    rows = [row[:2] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert rows[1:] == [[f"{one.parent.name}/{one.name}", one.parent.name] for one in paths]


@pytest.mark.parametrize(
    "body, section, rate",
    [
        ("y = 2 * x; log_mel(8000)", "", 8000),
        ("avg_pool1d(2); log_mel(8000)", "", None),
        ("avg_pool1d(2); log_mel(8000)", "data { sample_rate = 16000 }", 16000),
        ("log_mel(8000); log_mel(16000) <- x", "", None),
    ],
)
def test_the_rate_follows_from_log_mel_only_where_that_is_certain(body, section, rate):
    network = read_network(f"model m {{ input x: f32[1, ..800]; {body} }}\n{section}")
    assert describe(network)["data"].get("sample_rate") == rate
