"""TIR to the source of device functions, through TVM's code generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import ir, tirx


def device_module(functions: Mapping[str, Any], device: Any) -> Any:
    """No pointer is `__restrict__`, which would let a load move across a barrier."""
    launched = {
        "calling_conv": ir.CallingConv.DEVICE_KERNEL_LAUNCH,
        "target": device,
        "tirx.is_global_func": True,
        "tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"],
    }
    return tvm.IRModule(
        {name: one.with_attr(launched | {"global_symbol": name}) for name, one in functions.items()}
    )


def device_source(functions: Mapping[str, Any], device: Any) -> str:
    """In the language of `device`, a TVM target."""
    module = tirx.transform.LowerIntrin()(device_module(functions, device))
    generate = tvm.get_global_func(f"target.build.{device.kind.name}")
    return str(generate(module, device).inspect_source())
