"""Uses an artifact's C folder as its users would: through model.h, or through the example."""

import ctypes
import mmap
import re
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.cortex_m.firmware import STRICT
from tests.parity.ragged import flat


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_example(artifact, program, *flags, compiler="gcc"):
    run(compiler, *STRICT, *flags, *sorted(artifact.glob("c/*.c")), "-lm", "-o", program)
    return program


def build_library(artifact, path):
    sources = [artifact / "c" / name for name in ("model.c", "kernels.c", "weights.c")]
    aliasing = ["-O2", "-fstrict-aliasing", "-Wstrict-aliasing=1"]
    run("gcc", *STRICT, *aliasing, "-shared", "-fPIC", *sources, "-lm", "-o", path)
    return path


def write_samples(path, batches):
    with path.open("wb") as file:
        for inputs, target in batches:
            for sample in zip(
                *map(as_words, (*inputs.values(), *_targets(target).values())), strict=True
            ):
                file.writelines(part.tobytes() for part in sample)
    return path


def epoch_losses(printed):
    return [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", printed)]


def as_words(array):
    array = flat(array) if isinstance(array, list) else array
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)


def _targets(target):
    """By their fields."""
    if isinstance(target, dict):
        return {f"target_{name}": array for name, array in target.items()}
    return {} if target is None else {"target": target}


class RefusedError(Exception):
    pass


class Library:
    """Mirrors the Python API. A status other than TVMNET_OK is raised by its name."""

    def __init__(self, artifact, path):
        self.path = path
        self._library = ctypes.CDLL(str(path))
        header = (artifact / "c/model.h").read_text()
        self._prefix = re.search(r"void (\w+)_init\(", header)[1]
        self._statuses = re.findall(r"^    TVMNET_(\w+)", header, re.M)
        struct = re.search(r"typedef struct \{(.*?)\}", header, re.S)[1]
        fields = [
            (name, ctypes.c_void_p if star else ctypes.c_int32)
            for star, name in re.findall(r" (\*?)(\w+);", struct)
        ]
        self._batch_type = type("Batch", (ctypes.Structure,), {"_fields_": fields})
        self._per_sample = re.findall(r"const int32_t \*(length_\w+);", header)

    def __getitem__(self, name):
        return self._library[f"{self._prefix}_{name}"]

    @property
    def lr(self):
        return ctypes.c_float.in_dll(self._library, f"{self._prefix}_controls")

    def call(self, name, *arguments):
        if status := self[name](*arguments):
            raise RefusedError(self._statuses[status])

    def predict(self, batch, shape, **fields):
        output = np.empty(shape, np.float32)
        self._call_on("predict", batch, fields, *_counted(output))
        return output

    def predict_several(self, batch, shapes, **fields):
        """`shapes` has each output's, in order, or None to leave it out."""
        outputs = {name: np.empty(one, np.float32) for name, one in shapes.items() if one}
        places = [
            (outputs[n].ctypes.data, outputs[n].size) if shapes[n] else (0, 0) for n in shapes
        ]
        struct = np.array(places, np.uintp)
        self._call_on("predict", batch, fields, _counted(struct)[0])
        return outputs

    def loss(self, entry, batch, **fields):
        loss = ctypes.c_float()
        self._call_on(entry, batch, fields, ctypes.byref(loss))
        return loss.value

    def state(self):
        name_at, count_of = self["name"], self["count"]
        name_at.restype, count_of.restype = ctypes.c_char_p, ctypes.c_size_t
        tensors = {}
        while name := name_at(ctypes.c_size_t(len(tensors))):
            tensors[name.decode()] = values = np.empty(count_of(name), np.float32)
            self.call("get", name, *_counted(values))
        return tensors

    def set(self, name, values):
        self.call("set", name.encode(), *_counted(as_words(values)))

    def save(self, emit):
        """`emit` takes bytes, and returns something true to stop."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
        callback = signature(lambda address, size: bool(emit(ctypes.string_at(address, size))))
        self.call("save", callback, None)

    def _call_on(self, name, batch, fields, *arguments):
        """A length that is a list makes it the ragged call."""
        own = {n: np.int32(one) for n, one in fields.items() if isinstance(one, list)}
        if own:
            lengths = np.uintp([own[n].ctypes.data if n in own else 0 for n in self._per_sample])
            name, arguments = f"{name}_ragged", (_counted(lengths)[0], *arguments)
        self.call(name, self._batch(batch, fields | dict.fromkeys(own, 0)), *arguments)

    def _batch(self, batch, fields):
        arrays = {f"input_{name}": array for name, array in batch.inputs.items()}
        self._arrays = {
            name: _fenced(as_words(one)) for name, one in (arrays | _targets(batch.target)).items()
        }
        pointers = {name: array.ctypes.data for name, array in self._arrays.items()}
        samples = len(next(iter(arrays.values())))
        return ctypes.byref(self._batch_type(**{"samples": samples} | pointers | fields))


def _fenced(array):
    """A copy that can only be read, and not past its end: kernels read inputs where they lie."""
    end = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    copy = pages[end - array.nbytes : end].view(array.dtype)
    copy[:] = array.ravel()
    for start, size, access in (0, end, mmap.PROT_READ), (end, mmap.PAGESIZE, 0):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), access) == 0
    return copy


def _counted(array):
    return array.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(array.size)
