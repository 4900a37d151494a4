"""What a twin passes on. It leaves defaults to PyTorch, so that a wrong one of ours shows."""

from dataclasses import MISSING, fields
from typing import Any

from compiler.layers.arguments import Configured


def chosen_arguments(configured: Configured, **renamed: str) -> dict[str, Any]:
    """Those that the spec had to write, or that differ from what leaving them out would give."""
    values = {it.name: getattr(configured, it.name) for it in fields(configured)}
    required = {it.name: values[it.name] for it in fields(configured) if it.default is MISSING}
    defaults = type(configured)(**required)
    return {
        renamed.get(name, name): value
        for name, value in values.items()
        if name in required or value != getattr(defaults, name)
    }
