"""Where the kernels keep each element of a weight. The runtime, the VM and C all read it here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

Index: TypeAlias = Any  # an int, or an expression that a code generator will print


class Panels(NamedTuple):
    """A weight that is stored as [group, panel, tap, input, output in the panel].

    PyTorch has it as [group, output, input, tap], or transposed as [input, output].
    With every field 1, both layouts are the same.
    """

    outputs: Index = 1  # in each group
    inputs: Index = 1
    taps: Index = 1
    width: Index = 1  # the outputs in a panel
    output_stride: Index = 1  # in PyTorch's layout
    input_stride: Index = 1

    @staticmethod
    def of(tensor: Mapping[str, Any]) -> Panels:
        """`tensor` is one of a program's."""
        if "panels" not in tensor:
            return Panels()
        _, outputs, inputs, taps = tensor["panels"]
        strides = (1, outputs) if tensor.get("transposed") else (inputs * taps, taps)
        return Panels(outputs, inputs, taps, tensor["shape"][-1], *strides)

    def place(self, group: Index, output: Index, input: Index, tap: Index) -> Index:
        panel = group * ((self.outputs + self.width - 1) // self.width) + output // self.width
        return ((panel * self.taps + tap) * self.inputs + input) * self.width + output % self.width

    def place_of(self, index: Index) -> Index:
        """Of the element that has this flat index in PyTorch's layout."""
        return self.place(
            index // (self.outputs * self.inputs * self.taps),
            index // self.output_stride % self.outputs,
            index // self.input_stride % self.inputs,
            index % self.taps,
        )
