"""Random outputs, targets, losses and settings for a finished model."""

from __future__ import annotations

import json

from compiler.network import Network
from compiler.sizes import Shape, Size, largest, most_elements
from tests.parity.generator.draft import Draft

BATCHES = 1, 2, 3, 4, 5, 8, 13, 16, 17, 35
OPTIMIZERS = (
    "sgd(lr=0.01)",
    "sgd(lr=0.01, momentum=0.9, weight_decay=0.1)",
    "sgd(lr=0.01, momentum=0.7, nesterov=true)",
    "adam(lr=0.003)",
    "adam(lr=0.003, betas=[0.5, 0.9], weight_decay=0.1)",
    "adamw(lr=0.003, weight_decay=0.2)",
    "rmsprop(lr=0.001)",
    "adagrad(lr=0.003)",
)
SCHEDULES = (
    "step(every=2, factor=0.5)",
    "cosine(steps=3, warmup=1, min_lr=1e-4)",
    "cosine(warmup=0.2)",
    "linear(steps=5, warmup=0.3)",
    "linear(min_lr=2e-4)",
)
LEAST_MEMORY = 1  # as a budget, it stands for the least that the target's plan fits in


def finished(draft: Draft, has_head: bool = False) -> str:
    """The whole text. The loss may turn out not to suit the last layer."""
    objective = _Objective(draft, has_head)
    is_plain = not draft.random_labels and draft.chance(0.35)
    loss = _call(draft, draft.shape, has_head)[0].format("") if is_plain else objective.formula()
    network = draft.network()
    names = [name for name, it in network.parameters.items() if not it.is_statistic]
    has_batch_norm = any(node.layer.name == "batch_norm" for node in network.nodes)
    optional = {
        "schedule": draft.pick(SCHEDULES),
        "clip_norm": draft.pick([0.05, 1, 100]),
        "accumulate": 2,
        "update": json.dumps(draft.random.sample(names, draft.random.randint(1, len(names)))),
        "ema": draft.pick([0.5, 0.99]),
        "seed": draft.random.getrandbits(40),
    }
    settings = {name: value for name, value in optional.items() if draft.chance(0.18)}
    settings |= {"memory": LEAST_MEMORY} if draft.chance(0.06) else {}
    trained = json.loads(settings.get("update", "[]")) or names
    groups = [_group(draft, trained) for _ in range(draft.pick([0, 0, 0, 0, 1, 2]))]
    batch, optimizer = draft.pick(BATCHES[has_batch_norm:]), draft.pick(OPTIMIZERS)
    settings |= _adapter(draft, network) if draft.chance(0.2) else {}
    settings |= {"memory": LEAST_MEMORY} if not has_batch_norm and draft.chance(0.1) else {}
    if settings.keys() & {"update", "adapter"}:
        settings["frozen"] = draft.pick(["f32", "bf16", "int8", "int4"])
    if draft.chance(0.2):  # drawn last, so that a seed's other choices do not depend on it
        groups.append(_share_of_channels(draft, network, trained))
    return draft.text(
        objective.statements, *groups, batch=batch, loss=loss, optimizer=optimizer, **settings
    )


def _adapter(draft: Draft, network: Network) -> dict[str, str]:
    dense = [node for node in network.nodes if node.layer.name == "dense"]
    borrowed = {name for node in network.nodes for name in node.layer.borrowed().values()}
    own = sorted({node.parameters["weight"].name for node in dense} - borrowed)
    if not own:
        return {}
    on = draft.pick(["*", draft.pick(own).removesuffix(".weight")])
    return {"adapter": f'lora({draft.pick([1, 2, 8, 17])}, {draft.pick([1, 2, 4])}, on="{on}")'}


def _share_of_channels(draft: Draft, network: Network, names: list[str]) -> str:
    """A `param` with several axes has no channels."""
    of_layers = {it.name for node in network.nodes for own, it in node.parameters.items() if own}
    names = [name for name in names if name in of_layers or not network.parameters[name].shape[1:]]
    chosen = [name for name in names if draft.chance(0.6)]
    share = draft.pick([0.01, 0.25, 0.5, 0.8])
    return f"for {json.dumps(chosen)} {{ channels = {share} }}" if chosen else ""


def _group(draft: Draft, names: list[str]) -> str:
    name = draft.pick(names)
    pattern = draft.pick([name, f"*{name[-4:]}", f"{name[:1]}*"])
    values = draft.pick(["lr = 0.002", "weight_decay = 0", "lr = 0; weight_decay = 0.3"])
    return f'for "{pattern}" {{ {draft.pick([values, "weight_decay = 0.4; lr = 5e-3"])} }}'


def _call(draft: Draft, shape: Shape, has_head: bool) -> tuple[str, int | None]:
    """A loss with a gap for its values, and the axis of its classes, if any."""

    def weights(count: Size) -> list[float]:
        return [draft.pick([0.2, 1, 3]) for _ in range(largest(count))]

    class_axes = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    if has_head and len(shape) - 1 in class_axes:
        class_axes = class_axes[-1:]
    elif not class_axes or draft.chance(0.5):
        each = weights(shape[-1]) if len(shape) - 1 in class_axes and shape[-1] < 40 else 0.4
        calls = "mse({})", "l1({})", "huber({}delta=0.7)", "bce({})", f"bce({{}}pos_weight={each})"
        return draft.pick(calls), None
    axis = draft.pick(class_axes)
    name = draft.pick(["cross_entropy({}", "cross_entropy({}label_smoothing=0.1, ", "nll({}"])
    weight = f", weight={weights(shape[axis])}" * (shape[axis] < 40 and draft.chance(0.4))
    return f"{name}axis={axis}{weight})", axis


class _Objective:
    def __init__(self, draft: Draft, has_head: bool) -> None:
        self.draft, self.has_head = draft, has_head
        self.statements: list[str] = []
        self._lengths = {
            size: f"dim({fed.name}, {axis})"
            for fed in draft.network().inputs
            for axis, size in enumerate(fed.shape)
        }

    def formula(self) -> str:
        draft = self.draft
        last = draft.name("y")
        self.statements.append(f"{last} = it")
        labels = {label: shape for label, shape in draft.labels.items() if label not in ("x", "z")}
        heads = {last: draft.shape}
        heads |= draft.random.sample([*labels.items()], min(len(labels), draft.pick([0, 1, 1, 2])))
        terms = [self._term(*head) for head in heads.items()]
        if draft.chance(0.25):
            parameters = draft.network().parameters.items()
            name = draft.pick([name for name, it in parameters if not it.is_statistic])
            terms.append(draft.pick(["mean({} ** 2)", "0.01 * sum(abs({}))"]).format(name))
        outputs = [head for head in heads if head == last or draft.chance(0.7)]
        self.statements.append(f"output {', '.join(dict.fromkeys(outputs + draft.random_labels))}")
        return " + 0.4 * ".join(terms)

    def _term(self, label: str, shape: Shape) -> str:
        draft = self.draft
        derived = [
            axis
            for axis, size in enumerate(shape)
            if not isinstance(size, int) and size not in self._lengths
        ]
        if draft.chance(0.2):
            return self._without_target(label, shape)
        if derived:  # which a target cannot declare
            label = f"mean({label}, {derived})"
            shape = tuple(size for axis, size in enumerate(shape) if axis not in derived)
        call, axis = _call(draft, shape, self.has_head)
        dtype, is_soft = "f32", call.startswith("cross_entropy") and draft.chance(0.3)
        if axis is not None and not is_soft:
            dtype, shape = "i32", shape[:axis] + shape[axis + 1 :]
            # With fewer positions, all might be ignored, and the loss be NaN.
            if most_elements(size for size in shape if isinstance(size, int)) > 24:
                call = f"{call[:-1]}, ignore_index=1)"
        if call.startswith("nll"):
            label = f"log_softmax({label}, {axis})"
        target = draft.name("t")
        sizes = (str(size) if isinstance(size, int) else self._lengths[size] for size in shape)
        self.statements.append(f"target {target}: {dtype}[{', '.join(sizes)}]")
        return call.format(f"{label}, {target}" + ", " * ("{})" not in call))

    def _without_target(self, label: str, shape: Shape) -> str:
        # The cosine of single numbers has no gradient, and leaves only rounding to compare.
        if shape and isinstance(shape[-1], int) and shape[-1] > 1 and self.draft.chance(0.5):
            vector = f"mean({label}, {[*range(len(shape) - 1)]})" if len(shape) > 1 else label
            return f"contrastive({vector}, cos({vector}), scale=3)"
        forms = "mean(sin({0}) * {0})", "mse({0}, detach(tanh({0})) + 1)", "huber({0}, 0.5)"
        return self.draft.pick(forms).format(label)
