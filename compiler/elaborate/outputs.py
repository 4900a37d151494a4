"""What the outputs may depend on, and what nothing depends on."""

from collections.abc import Mapping
from itertools import islice

from compiler.elaborate.graph import NetworkDraft
from compiler.layers.normalization import Normalize
from compiler.network import Network, Node, Source, ancestors

_MOST_WARNINGS = 5


def check_outputs(outputs: Mapping[str, Source], graph: NetworkDraft) -> bool:
    is_sound = True
    for output in outputs.values():
        needed = ancestors([output], graph.nodes) if graph.targets else set()
        if target := next(filter(needed.__contains__, graph.targets), None):
            help = "a target is there only in training: list what `predict` gives with `output`"
            graph.report.add(
                output.span, f"this output depends on the target `{target.name}`", help
            )
        elif output.dtype != "float32":
            message = "the model's output must be f32, but this is i32"
            graph.report.add(output.span, message, "pass it through `embedding`")
        is_sound &= not target and output.dtype == "float32"
    return is_sound


def unused_warnings(network: Network) -> list[str]:
    """Only the ends of unused branches are named."""
    used = {source for node in network.all_nodes for source in node.sources}
    used |= {*network.outputs.values(), *([network.objective.value] if network.objective else ())}
    readers = (node for node in network.all_nodes if node in used)
    shared = {parameter for node in readers for parameter in node.parameters.values()}
    unused = {one.span: f"the target `{one.name}`" for one in network.targets if one not in used}
    for node in network.nodes:
        if node not in used and (node.sources or shared.isdisjoint(node.parameters.values())):
            unused.setdefault(node.span, f"`{node.path}` ({node.title})")
    warnings = [
        f"warning: nothing depends on {what} at {span}"
        for span, what in islice(unused.items(), _MOST_WARNINGS)
    ]
    more = len(unused) - len(warnings)
    return warnings + [f"warning: nothing depends on {more} more"] * (more > 0)


def idle_warnings(network: Network) -> list[str]:
    """The name suggests PyTorch's `functional.normalize`, or statistics taken from the data."""
    return [
        f"warning: `normalize` at {node.span} changes no value, and only turns automatic scaling "
        "off\nhelp: give it `mean` and `std`; for a length of 1, write it * rsqrt(sum(it ** 2))"
        for node in network.all_nodes
        if node.layer == Normalize() and isinstance(node.sources[0], Node)
    ][:1]
