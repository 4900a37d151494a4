"""An unfinished run of 0.1.0 resumes only if its data gives the same fingerprints and batches.

goldens/first_release.json has what that release stored and gave. It must never be refreshed.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from runtime import data
from tests.data.first_release import CASES

RECORDED = json.loads((Path(__file__).parent / "goldens" / "first_release.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_the_same_command_gives_the_same_batches(
    tmp_path, monkeypatch, signature, train, joined, name
):
    monkeypatch.chdir(tmp_path)
    write, shape, settings, options = CASES[name]
    path, model = write(tmp_path), signature(shape, layers=["dense"], **settings)
    stored = RECORDED[name]["data"], {}
    for _ in range(3):
        opened = train(path, model, data.Reading.from_stored(*stored, model, True), **options)
        stored = json.loads(json.dumps(opened.reading.to_json())), opened.reading.files
        assert [one.fingerprint for one in opened[:2]] == RECORDED[name]["fingerprints"]
        feeds = joined(opened.train.shuffled(7, seed=3, epoch=1, start=1)).feeds
        checksums = [zlib.crc32(np.ascontiguousarray(one)) for one in feeds.values()]
        assert checksums == RECORDED[name]["batches"]
