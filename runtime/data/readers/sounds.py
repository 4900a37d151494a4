"""Sounds: in class folders or, to predict on, in any folder or one alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from runtime.data.lengths import takes_own_lengths
from runtime.data.ragged import Feed
from runtime.data.readers import folders
from runtime.data.request import Request, Samples
from runtime.data.signature import Slot
from runtime.errors import UserError


def is_in(folder: Path, request: Request) -> bool:
    """A model that does not say that it takes sounds is told so, unless there are images too."""
    if request.signature.data.sample_rate:
        return True
    return not folders.has_images(folder) and folders.has_sounds(folder)


def read(path: Path, request: Request) -> Samples:
    target, reading, labels = request.lone_target("sounds"), request.reading, {}
    part = folders.find_part(path, request) if path.is_dir() else folders.Part(path.parent)
    root = part.folder
    found = sorted(folders.walk(root)) if path.is_dir() else [path]
    files = list(filter(folders.is_sound, found))
    if not files:
        raise UserError("found no sounds here, such as .wav, .flac, .ogg or .mp3 files")
    _sound_input(request)
    if target:
        files = [file for file in files if file.parent != root]
        labels[target.name], names = folders.folder_classes(files, root, request, "sound")
        reading = reading.with_names(target.name, classes=names)
    paths = [file.relative_to(root).as_posix() for file in files]
    samples = _decoded(root, paths, labels, replace(request, reading=reading))

    notes = [f"{root.relative_to(path)}/"] if path in root.parents else []
    if len(found) > len(files):
        notes.append(f"other files skipped: {len(found) - len(files)}")
    is_labelled = part.held_out and (folders.subfolders(part.held_out) or not target)
    own_part = part.held_out_role if is_labelled else None
    return samples._replace(own_part=own_part, part="; ".join(notes))


def read_files(
    files: Sequence[str | PathLike[str]], y: Mapping[str, Any], request: Request
) -> Samples:
    """Those that a Python caller lists, with their targets."""
    signature = request.signature
    labels = {name: signature.accept(signature.slots[name], own) for name, own in y.items()}
    samples = _decoded(Path(), [fspath(file) for file in files], labels, request)
    return samples._replace(dataset=replace(samples.dataset, summary="sound files"))


def _decoded(
    root: Path, names: Sequence[str], labels: Mapping[str, Feed], request: Request
) -> Samples:
    from runtime.data.readers.sound_sets import SoundFiles
    from runtime.data.readers.waveforms import Decoder

    (slot, rate), signature, reading = _sound_input(request), request.signature, request.reading
    *channels, most = slot.sized(signature.longest)
    are_lists = takes_own_lengths(slot, signature)
    least = signature.lengths[str(slot.shape[-1])][0] if are_lists else most
    files = SoundFiles(root, names, slot, Decoder(rate, (*channels, 1)[0], least, most))
    dataset = replace(files.dataset(labels, signature), are_lists=are_lists)
    return Samples(dataset, replace(reading, units={slot.name: "sound", **reading.units}))


def _sound_input(request: Request) -> tuple[Slot, int]:
    """With its rate."""
    slot, signature = request.lone_input("sounds"), request.signature
    shape = slot.sized(signature.longest)
    has_channels = len(shape) == 2 and isinstance(slot.shape[0], int) and shape[0] < shape[1]
    if slot.is_integer or not (len(shape) == 1 or has_channels):
        raise UserError(
            f"sounds need an input f32[samples] or f32[channels, samples], and {slot.title} is "
            f"{'i32' if slot.is_integer else 'f32'}{list(shape)}\n"
            "help: `log_mel` makes a spectrogram of one, and `tvmnet new --data` writes such a spec"
        )
    if not signature.data.sample_rate:
        raise UserError(
            f"the spec does not say how many samples of {slot.title} make a second\n"
            "help: start the model with log_mel(16000), or add: data { sample_rate = 16000 }"
        )
    if request.reading.units.get(slot.name) == "numbers":
        raise UserError(
            f"{slot.title} was trained on numbers far beyond the -1 to 1 of a sound file; "
            "give arrays in those units"
        )
    return slot, signature.data.sample_rate
