"""`log_mel` as ONNX operators."""

from __future__ import annotations

import numpy as np

from compiler.export.graph import OnnxGraph
from compiler.layers.sound import LogMel
from compiler.sizes import Shape


def log_mel(layer: LogMel, graph: OnnxGraph, x: str, source: Shape, result: Shape) -> str:
    spare, margin = layer.fft - layer.window, layer.fft // 2
    taper = np.pad(layer.taper, (spare // 2, spare - spare // 2))
    signals = graph.apply("Reshape", x, graph.sizes([-1, source[-1], 1]))
    centred = graph.apply("Pad", signals, graph.integers([0, margin, 0] * 2))
    hop, size = graph.integers(layer.hop), graph.integers(layer.fft)
    spectra = graph.apply("STFT", centred, hop, graph.floats(taper), size)
    power = graph.apply("ReduceSumSquare", spectra, graph.integers([-1]), keepdims=0)
    mels = graph.affine(power, _filter_matrix(layer), None)
    levels = graph.apply("Log", graph.apply("Max", mels, graph.floats(layer.floor)))
    by_mel = graph.apply("Transpose", levels, perm=[0, 2, 1])
    return graph.apply("Reshape", by_mel, graph.sizes([-1, *result]))


def _filter_matrix(layer: LogMel) -> np.typing.NDArray[np.float64]:
    """[mels, bins]."""
    runs, slopes = layer.filters
    bins, run_of_bin = np.arange(len(slopes)), np.repeat(np.arange(layer.mels + 1), np.diff(runs))
    matrix = np.zeros((layer.mels + 2, len(bins)))
    matrix[run_of_bin + 1, bins], matrix[run_of_bin, bins] = np.transpose(slopes)
    return matrix[1:-1]
