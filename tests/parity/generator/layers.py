"""Random calls of the built-in layers."""

from compiler.sizes import Shape, largest
from tests.parity.generator.draft import CHANNELS, Draft


def random_layer(draft: Draft) -> str:
    shape = draft.shape
    first, last = (largest(shape[0]), largest(shape[-1])) if shape else (1, 1)
    width = draft.pick([last, draft.pick(CHANNELS)])
    axes = draft.random.sample(range(len(shape)), len(shape))
    layout = ", transposed=true" * (len(draft.statements) % 3 == 2)
    specific = [f"dense({width}, bias={draft.flag(0.8)}{layout})"]
    if len(shape) in (2, 3):
        specific += [_convolution(draft, shape) for _ in range(2 * len(shape) - 2)]
        specific.append(_pool(draft, len(shape) - 1))
    if len(shape) == 2:
        direction = f"layers={draft.pick([1, 1, 2])}, bidirectional={draft.flag(0.3)}"
        specific.append(f"{draft.pick(['lstm', 'gru'])}({min(width, 33)}, {direction})")
        specific.append(f"attention({draft.divisor(last)}, causal={draft.flag(0.5)})")
    if last > 8 and len(shape) < 3 and len(draft.statements) % 4 == 1:
        specific.append(f"log_mel(400, 3, {min(last, 20)}, {1 + first % 5}, floor=1e-3)")
    general = [
        *("batch_norm", "layer_norm", "rms_norm", f"group_norm({draft.divisor(first)})"),
        *(f"{name}({draft.pick([-1, *axes])})" for name in ("softmax", "log_softmax")),
        *("hardswish", 'gelu(approximate="tanh")', "normalize(0.3, 0.5)", "position_embedding"),
        *(f"transpose({axes})", f"transpose({axes})", f"upsample({draft.pick([2, 3])})"),
        f"reshape([{draft.divisor(first)}, -1{draft.pick(['', f', {draft.divisor(last)}'])}])",
        *([f"mean({axes[0]})"] if len(shape) > 1 else []),
    ]
    return draft.pick(specific if draft.chance(0.6) else general)


def _per_axis(draft: Draft, rank: int, choices: list[int]) -> list[int]:
    if draft.chance(0.7):
        return [draft.pick(choices)] * rank
    return [draft.pick(choices) for _ in range(rank)]


def _convolution(draft: Draft, shape: Shape) -> str:
    rank, channels = len(shape) - 1, largest(shape[0])
    name = "conv_transpose2d" if rank == 2 and draft.chance(0.2) else f"conv{rank}d"
    groups = draft.pick([1, 1, 1, channels, draft.divisor(channels)])
    out = draft.pick([channels, groups * max(draft.pick(CHANNELS) // groups, 1)])
    kernel = _per_axis(draft, rank, [1, 1, 2, 3, 3, 3, 4, 5])
    halves = [size // 2 for size in kernel]
    padding = draft.pick([halves, halves, '"same"', _per_axis(draft, rank, [0, 0, 1, 2, 3])])
    stride = _per_axis(draft, rank, [1, 1, 1, 2, 2, 3])
    dilation = _per_axis(draft, rank, [1, 1, 1, 1, 2, 3])
    return (
        f"{name}({out}, {kernel}, stride={stride}, padding={padding}, dilation={dilation}, "
        f"groups={groups}, bias={draft.flag(0.6)})"
    )


def _pool(draft: Draft, rank: int) -> str:
    kernel = _per_axis(draft, rank, [2, 2, 3, 4])
    stride = draft.pick([kernel, _per_axis(draft, rank, [1, 2, 3])])
    padding = [draft.random.randint(0, size // 2) for size in kernel]
    return f"{draft.pick(['max', 'max', 'avg'])}_pool{rank}d({kernel}, {stride}, {padding})"


def random_attention(draft: Draft) -> list[str]:
    """`attend` from the current value to a sequence, with `rotary` or without."""
    kv_heads, size = draft.pick([1, 2, 3]), draft.pick([2, 4, 6, 16, 18])
    heads, (q, k, v) = kv_heads * draft.pick([1, 1, 2]), map(draft.name, "qkv")
    sequences = [label for label, shape in draft.labels.items() if len(shape) == 2]
    own = draft.name("v")
    memory, turned = draft.pick([own, *sequences]), draft.chance(0.5)
    masking = draft.pick(["", ", causal=true", f", causal=true, window={draft.pick([1, 3, 9])}"])
    return [
        f"{own} = it",
        f"{q}: {{ dense({heads * size}){f'; rotary({heads})' * turned} }}",
        f"{k}: {{ dense({kv_heads * size}){f'; rotary({kv_heads}, 50)' * turned} }} <- {memory}",
        f"{v}: dense({kv_heads * size}) <- {memory}",
        f"attend({heads}, {kv_heads}{masking}{', scale=0.4' * draft.chance(0.3)}) "
        f"<- {q}, {k}, {draft.pick([v, v, k])}",
    ]
