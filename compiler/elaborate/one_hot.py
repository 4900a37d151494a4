"""Finds the class targets that no loss reads, but that a formula makes one-hot."""

from collections import defaultdict

from compiler.elaborate.graph import NetworkDraft
from compiler.layers.functions import Comparison
from compiler.layers.values import Numbers
from compiler.network import Input, Node, Source


def count_compared_classes(graph: NetworkDraft) -> None:
    """`y == [0, 1, 2]` gives `y` three classes, unless it is compared with other numbers too."""
    counts: dict[Input, int] = {}
    compared: dict[Input, set[float]] = defaultdict(set)
    for node in (node for node in graph.nodes if isinstance(node.layer, Comparison)):
        for own, other in (node.sources, node.sources[::-1]):
            origin = graph.origin(own)
            if not origin or own.dtype != "int32" or origin.fed not in graph.targets:
                continue
            numbers = _numbers(other)
            is_equality = node.layer.name in ("==", "!=")
            if is_equality and len(numbers) > 1 and numbers == tuple(range(len(numbers))):
                # The other columns of a target may hold anything.
                count = len(numbers) if origin.columns is None else 0
                counts[origin.fed] = max(counts.get(origin.fed, 0), count)
            # As in `y >= 0`, an order may be there to leave out marks such as -1.
            compared[origin.fed].update(numbers if is_equality else [-1])
    for target, count in counts.items():
        if not target.limits and compared[target] <= set(range(count)):
            target.limits[None] = count


def _numbers(value: Source) -> tuple[float, ...]:
    while isinstance(value, Node) and value.layer.only_rearranges:
        value = value.sources[0]
    if not (isinstance(value, Node) and isinstance(value.layer, Numbers)):
        return ()
    return value.layer.value if isinstance(value.layer.value, tuple) else (value.layer.value,)
