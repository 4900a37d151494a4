"""Collects ONNX operators and constants into a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

import compiler
from compiler.network import Network, Source
from compiler.package.metadata import input_lengths
from compiler.sizes import Length, Quotient, Shape, Size
from runtime.data.scaling import Scale
from runtime.executors.base import OUTPUT

OPSET = 20


class OnnxGraph:
    """Values are known by their ONNX names, and have a batch axis before a sample's axes.

    That axis has size 1 in a value that is the same for all samples.
    """

    def __init__(self, network: Network) -> None:
        self.scope = ""  # what new names start with: the path of the layer being translated
        self._network = network
        self._operators: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._constant_names: dict[object, str] = {}

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{operator}_{len(self._operators)}"
        self._operators.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def floats(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.float32))

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.int64))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of these sizes, at the lengths of the call."""
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return self.integers(fixed)
        return self.apply("Concat", *map(self._size, sizes), axis=0)

    def reshape(self, value: str, shape: Sequence[Size]) -> str:
        """Reshape each sample. A 0 keeps that axis's size, and -1 takes what is left."""
        return self.apply("Reshape", value, self.sizes([0, *shape]))

    def with_rank(self, value: str, source: Source, rank: int) -> str:
        """A sample's missing axes belong after the batch axis, not before."""
        missing = range(1, rank - len(source.shape) + 1)
        return self.apply("Unsqueeze", value, self.integers(missing)) if missing else value

    def for_each_sample(self, value: str, source: Source) -> str:
        if source.is_batched:
            return value
        batch = self.apply("Shape", self._network.inputs[0].name, end=1)
        shape = self.apply("Concat", batch, self.integers([1] * len(source.shape)), axis=0)
        return self.apply("Expand", value, shape)

    def affine(self, value: str, weight: NDArray[Any], bias: NDArray[Any] | None) -> str:
        """PyTorch's `linear`, on the last axis."""
        product = self.apply("MatMul", value, self.floats(weight.T))
        return product if bias is None else self.apply("Add", product, self.floats(bias))

    def scaled(self, value: str, scale: Scale, rank: int) -> str:
        mean, rest_of_mean, std = map(self.floats, scale.in_float32(rank))
        centred = self.apply("Sub", self.apply("Sub", value, mean), rest_of_mean)
        return self.apply("Div", centred, std)

    def unscaled(self, value: str, scale: Scale, rank: int) -> str:
        mean, rest_of_mean, std = map(self.floats, scale.in_float32(rank))
        centred = self.apply("Mul", value, std)
        return self.apply("Add", self.apply("Add", centred, rest_of_mean), mean)

    def finish(self, results: Mapping[str, str]) -> onnx.ModelProto:
        network, outputs = self._network, []
        taken = {one.name for one in network.inputs}
        for name, result in results.items():
            own = "output" if name == OUTPUT else name
            while own in taken or (own != name and own in results):
                own += "_"
            taken.add(own)
            self._operators.append(helper.make_node("Identity", [result], [own]))
            outputs.append(_declare(own, "float32", network.outputs[name].shape))
        graph = helper.make_graph(
            self._operators,
            network.name,
            [_declare(one.name, one.dtype, one.shape) for one in network.inputs],
            outputs,
            self._constants,
        )
        return helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="tvmnet",
            producer_version=compiler.__version__,
        )

    def constant(self, values: NDArray[Any]) -> str:
        """Equal ones are stored once, so a layer that is applied twice costs no more."""
        key = values.dtype, values.shape, sha256(values.tobytes()).digest()
        if key not in self._constant_names:
            name = self._constant_names[key] = f"{self.scope}/constant_{len(self._constants)}"
            self._constants.append(numpy_helper.from_array(values, name))
        return self._constant_names[key]

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return self.integers([size])
        total = self._size(size.constant)
        for term, weight in size.terms:
            total = self.apply(
                "Add", total, self.apply("Mul", self._term(term), self._size(weight))
            )
        return total

    def _term(self, term: Length | Quotient) -> str:
        if isinstance(term, Quotient):
            return self.apply("Div", self._size(term.dividend), self._size(term.divisor))
        one, axis = input_lengths(self._network.inputs)[term]
        return self.apply("Shape", one.name, start=axis + 1, end=axis + 2)


def _declare(name: str, dtype: str, shape: Shape) -> onnx.ValueInfoProto:
    axes = ["batch", *(size if isinstance(size, int) else str(size) for size in shape)]
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), axes
    )
