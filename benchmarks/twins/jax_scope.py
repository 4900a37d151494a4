"""Which specs the JAX twin can express."""

from typing import Any

from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.jax_layers import ANY_ORDER, CHANNELS_LAST, PYTORCH_ORDER
from compiler.layers.parameters import Group
from compiler.network import Network, Node
from runtime.executors.base import TARGET


def sole_loss(network: Network) -> tuple[Any, str | None]:
    """The loss, and the activation that it reads past, if any."""
    assert network.objective
    ((node, (_, activation)),) = network.objective.terms.items()
    return vars(node.layer)["loss"], activation


def is_within_jax_scope(network: Network) -> bool:
    """Built-in layers with parameters of their own, and one loss with an implicit target."""
    training, objective = network.training, network.objective
    if not (training and objective and list(objective.terms) == [objective.value]):
        return False
    schedule = (
        {"name": training.schedule.name, **vars(training.schedule)} if training.schedule else {}
    )
    return (
        [target.name for target in network.targets] == [TARGET]
        and all(map(_is_plain, network.nodes))
        and chosen_arguments(sole_loss(network)[0]).keys().isdisjoint({"weight", "pos_weight"})
        and training.ema is None
        and training.adapter is None
        and schedule.get("name") != "linear"
        and schedule.get("steps", 1) is not None
        and not 0 < schedule.get("warmup", 0) < 1
    )


def _is_plain(node: Node) -> bool:
    name, arguments = node.layer.name, chosen_arguments(node.layer)
    if name == "mean":
        return list(arguments) == ["axis"] and len(arguments["axis"]) == 1
    return (
        name in CHANNELS_LAST | ANY_ORDER | PYTORCH_ORDER
        and not (name in ("gelu", "softmax", "log_softmax") and arguments)
        and all(
            (one.name, one.group) == (f"{node.path}.{own}", Group())
            for own, one in node.parameters.items()
        )
    )
