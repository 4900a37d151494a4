import struct

import numpy as np
import pytest
from PIL import Image

from runtime import data
from runtime.data import Given
from runtime.errors import UserError


def numbered(rows, classes=3):
    """Samples whose input is their own number."""
    rows = np.asarray(rows)
    return Given(rows[:, None] / 1000, rows % classes)


@pytest.fixture
def split(signature, train, whole):
    """Trains on rows after `reading`, and gives the rows on each side and the new reading."""

    def run(rows, reading=None, fraction=0.2):
        opened = train(numbered(rows), signature([1]), reading, valid_fraction=fraction)
        sides = [
            (whole(one).x.ravel() * 1000).round().tolist() if one else [] for one in opened[:2]
        ]
        stored = opened.reading.to_json(), opened.reading.files
        return *sides, data.Reading.from_stored(*stored, signature([1]), is_trained=True)

    return run


def test_a_split_is_disjoint_and_keeps_class_shares(signature, train, whole):
    given = Given(np.arange(100.0)[:, None], np.repeat([0, 1, 2], [70, 20, 10]))
    kept, held = map(whole, train(given, signature([1]), valid_fraction=0.2)[:2])
    assert sorted([*kept.x.ravel(), *held.x.ravel()]) == list(range(100))
    assert np.bincount(held.y).tolist() == [14, 4, 2]
    with pytest.raises(UserError, match="no samples to validate on"):
        train(given, signature([1]), valid_fraction=0.001)


@pytest.mark.parametrize("seed", range(6))
def test_bce_keeps_class_shares_too(signature, train, whole, seed):
    y = np.random.default_rng(seed).permutation(200)[:, None] < 10
    model = signature([1], target=[1], loss="bce")
    opened = train(Given(np.arange(200.0)[:, None], y), model, valid_fraction=0.2)
    assert whole(opened.valid).y.sum() == 2


@pytest.mark.parametrize("seed", range(5))
def test_what_was_trained_on_is_never_held_out_wherever_it_moves(split, seed):
    random, reading, ever_trained, rows = np.random.default_rng(seed), None, set(), np.arange(200)
    for turn in range(1, 7):
        fraction = random.choice([0.1, 0.2, 0.3])
        trained, held, reading = split(rows, reading, fraction)
        ever_trained |= set(trained)
        assert held
        assert not ever_trained & set(held)
        assert split(rows, reading, fraction)[:2] == (trained, held)
        new, copies = np.arange(20) + 300 * turn, random.choice(rows, 10)
        rows = random.permutation([*random.permutation(rows)[15:], *new, *copies])


def test_added_rows_leave_the_held_out_ones_in_place(split):
    _, held, reading = split(range(500))
    _, more_held, _ = split(range(599, -1, -1), reading)
    assert set(held) < set(more_held)
    assert len(more_held) == 120


def test_a_few_common_cases_are_on_both_sides(split):
    trained, held, reading = split([0, 1, 2] * 50)
    assert (set(trained), set(held), len(held)) == ({0, 1, 2}, {0, 1, 2}, 30)
    assert split([0, 1, 2] * 50, reading)[:2] == (trained, held)


def test_nothing_is_left_to_hold_out_once_all_was_trained_on(split):
    reading = split(range(50), split(range(50))[2], fraction=None)[2]
    with pytest.raises(UserError, match=r"trained on all of these samples.*--valid"):
        split(range(50), reading)


@pytest.mark.parametrize(("fraction", "is_noted"), [(0.1, False), (0.3, True)])
def test_too_few_held_out_are_noted_but_rounding_is_not(
    split, signature, train, fraction, is_noted
):
    *_, reading = split(range(14), fraction=0.1)
    opened = train(numbered(range(14)), signature([1]), reading, valid_fraction=fraction)
    assert any("fewer samples are held out" in note for note in opened.notes) == is_noted


def test_the_record_takes_eight_bytes_a_sample(split):
    reading = split(range(1000), split(range(1000))[2])[2]
    assert sum(map(len, reading.files.values())) == 8000


def test_the_held_out_samples_are_found_in_another_format(tmp_path, signature, train, whole):
    x, y = np.random.default_rng(0).integers(256, size=(40, 5), dtype=np.uint8), np.arange(40) % 3
    opened = train(Given(x, y), signature([5]), valid_fraction=0.25)
    np.savetxt(tmp_path / "t.csv", np.c_[x, y][::-1], "%d", ",")
    for other in (tmp_path / "t.csv", Given(x[::-1] / 255, y[::-1])):
        dataset = data.open_evaluation(other, signature([5]), opened.reading, data.Options())
        found = whole(data.held_out_part(dataset, signature([5]), opened.reading))
        np.testing.assert_allclose(found.x[::-1] * 255, whole(opened.valid).x, rtol=1e-6)


def test_a_validation_file_with_training_samples_is_noted(signature, train):
    opened = train(numbered(range(30)), signature([1]), valid=numbered(range(26, 40)))
    assert opened.notes == ["4 of the validation samples are also training samples"]


def test_a_renamed_image_is_still_known(tmp_path, signature, train):
    for index in range(30):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("L", (2, 2), index).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    first = train(tmp_path, signature([1, 2, 2], 2), valid_fraction=0.2)
    held = {first.valid.names[index] for index in first.valid.indices}
    for file in list(tmp_path.glob("*/*.png")):
        file.rename(file.with_stem(f"{99 - int(file.stem)} was {file.stem}"))
    again = train(tmp_path, signature([1, 3, 3], 2), first.reading, valid_fraction=0.2).valid
    names = (again.names[index] for index in again.indices)
    assert {name[:2] + name.split()[-1] for name in names} == held


def write_sets(folder, kind):
    """Twenty training images that are dark, and three others that are bright."""
    for part, values in {"train": range(20), "test": range(200, 203)}.items():
        if kind == "idx":
            for role, shape in {"images": (len(values), 1, 1), "labels": (len(values),)}.items():
                content = bytes(values if role == "images" else [one % 2 for one in values])
                header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
                (folder / f"{part}-{role}-idx{len(shape)}-ubyte").write_bytes(header + content)
            continue
        for value in values:
            place = folder / ("train" if part == "train" else kind) / "ab"[value % 2]
            place.mkdir(parents=True, exist_ok=True)
            Image.new("L", (1, 1), value).save(place / f"{value}.png")


@pytest.mark.parametrize("kind", ["idx", "test", "valid"])
def test_early_stopping_never_looks_at_the_test_set(tmp_path, signature, train, whole, kind):
    write_sets(tmp_path, kind)
    assert whole(train(tmp_path, signature([1, 1, 1], 2)).valid).x.min() == 200
    opened = train(tmp_path, signature([1, 1, 1], 2), patience=2)
    by_spec = train(tmp_path, signature([1, 1, 1], 2), keeps_best=True)
    assert by_spec.valid.fingerprint == opened.valid.fingerprint
    sizes = len(opened.train), len(opened.valid), whole(opened.valid).x.min() == 200
    assert sizes == ((20, 3, True) if kind == "valid" else (18, 2, False))


def test_early_stopping_on_a_handful_of_new_samples_is_refused(split, signature, train):
    reading = split(range(200), fraction=None)[2]
    with pytest.raises(UserError, match="only 2 of these samples have not been trained on"):
        train(numbered(range(202)), signature([1]), reading, valid_fraction=0.2, patience=3)


@pytest.mark.parametrize(("rows", "is_noted"), [(range(150), False), (range(500, 600), True)])
def test_data_of_which_nothing_is_recognised_gets_a_note(split, signature, train, rows, is_noted):
    opened = train(numbered(rows), signature([1]), split(range(100))[2], valid_fraction=0.2)
    assert any("met none of these" in note for note in opened.notes) == is_noted
