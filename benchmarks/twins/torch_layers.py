"""The PyTorch module for each layer of the language."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.axes import batched_axis, reshaped_sizes
from benchmarks.twins.torch_formulas import FORMULA_BUILDERS, Function
from benchmarks.twins.torch_sound import log_mel
from compiler.layers.adapter import Lora
from compiler.network import Node
from compiler.sizes import largest


class Dense(nn.Linear):
    def __init__(
        self, node: Node, out: int, weight: str | None = None, transposed: bool = False, **rest: Any
    ) -> None:
        super().__init__(_width(node), out, **rest)
        self.transposed = transposed
        if transposed:
            self.weight = nn.Parameter(self.weight.detach().T.contiguous())

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(
            input, self.weight.T if self.transposed else self.weight, self.bias
        )


class Adapted(Dense):
    """As PEFT's `lora.Linear`, with the base layer's parameters under their own names."""

    def __init__(self, node: Node, adapter: Lora, **arguments: Any) -> None:
        super().__init__(node, **arguments)
        self.lora_A = nn.Linear(self.in_features, adapter.rank, bias=False)
        self.lora_B = nn.Linear(adapter.rank, self.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)
        self.dropout, self.scaling = nn.Dropout(adapter.dropout), adapter.alpha / adapter.rank

    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = self.lora_B(self.lora_A(self.dropout(input)))
        return super().forward(input) + change * self.scaling


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, node: Node, mean: Any = 0.0, std: Any = 1.0) -> None:
        super().__init__()
        along_first_axis = (-1,) + (1,) * (len(node.shape) - 1)
        for name, value in ("mean", mean), ("std", std):
            self.register_buffer(name, torch.tensor(value).reshape(along_first_axis), False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class PositionEmbedding(nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn([largest(size) for size in node.shape]))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight[tuple(slice(size) for size in x.shape[1:])]


class SelfAttention(nn.MultiheadAttention):
    """The same parameters and numbers, without the copies that its general `forward` makes."""

    def __init__(self, node: Node, heads: int, causal: bool = False) -> None:
        super().__init__(_width(node), heads, batch_first=True)
        self.causal = causal

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        projected = functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        query, key, value = projected.chunk(3, dim=-1)
        joined = attend(query, key, value, self.num_heads, causal=self.causal)
        return functional.linear(joined, self.out_proj.weight, self.out_proj.bias)


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    kv_heads: int | None = None,
    causal: bool = False,
    window: int = 0,
    scale: float | None = None,
    dropout: float = 0,
) -> Tensor:
    q, k, v = by_head(q, heads), by_head(k, kv_heads or heads), by_head(v, kv_heads or heads)
    is_seen = None
    if window:
        is_seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril().triu(1 - window)
    mixed = functional.scaled_dot_product_attention(
        q, k, v, is_seen, dropout, causal and not window, scale=scale, enable_gqa=bool(kv_heads)
    )
    return mixed.transpose(1, 2).flatten(2)


class Attend(nn.Module):
    def __init__(self, node: Node, dropout: float = 0, **arguments: Any) -> None:
        super().__init__()
        self.dropout, self.arguments = dropout, arguments

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, dropout=self.dropout * self.training, **self.arguments)


def rotary(
    x: Tensor,
    heads: int,
    base: float = 10000.0,
    factor: float = 1.0,
    wavelengths: tuple[float, ...] = (),
) -> Tensor:
    """The angles are float32 whatever x is, as in Transformers."""
    x, count = by_head(x, heads), partial(torch.arange, dtype=torch.float32, device=x.device)
    frequencies = 1.0 / base ** (count(0, x.shape[-1], 2) / x.shape[-1])
    kept: Any = 0
    if wavelengths:
        short, long = wavelengths
        kept = ((frequencies * long / (2 * torch.pi) - 1) / (long / short - 1)).clamp(0, 1)
    frequencies = kept * frequencies + (1 - kept) * frequencies / factor
    angles = torch.outer(count(x.shape[2]), frequencies).repeat(1, 2)
    first, second = x.chunk(2, -1)
    turned = x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()
    return turned.transpose(1, 2).flatten(2)


class BatchNorm(nn.BatchNorm1d):
    """For samples of any rank, since `reuse` may give it several."""

    def __init__(self, node: Node, **arguments: Any) -> None:
        super().__init__(_channels(node), **arguments)
        self.num_batches_tracked = None

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def module_for(node: Node) -> nn.Module:
    arguments = chosen_arguments(node.layer, layers="num_layers", slope="negative_slope")
    return _BUILDERS[node.layer.name](node, **arguments)


def _channels(node: Node) -> int:
    return largest(node.sources[0].shape[0])


def _width(node: Node) -> int:
    return largest(node.sources[0].shape[-1])


def _as_is(module: type[nn.Module]) -> Callable[..., nn.Module]:
    return lambda node, **arguments: module(**arguments)


def _convolution(module: type[nn.Module]) -> Callable[..., nn.Module]:
    return lambda node, out, kernel, **rest: module(_channels(node), out, kernel, **rest)


def _pool(module: type[nn.Module]) -> Callable[..., nn.Module]:
    return lambda node, kernel, **rest: module(kernel, **rest)


def _recurrence(module: type[nn.Module]) -> Callable[..., nn.Module]:
    def build(node: Node, hidden: int, **rest: Any) -> nn.Module:
        rnn = module(_width(node), hidden, batch_first=True, **rest)
        rnn.register_forward_hook(lambda _, sources, outputs_and_state: outputs_and_state[0])
        return rnn

    return build


def _rms_norm(node: Node, eps: float = torch.finfo(torch.float32).eps) -> nn.Module:
    """PyTorch's default follows the type, and a twin in float64 must keep that of float32."""
    return nn.RMSNorm(_width(node), eps)


def _reshape(node: Node, **_: Any) -> nn.Module:
    sizes_for = reshaped_sizes(node)
    return Function(lambda x: x.reshape(sizes_for(x.shape)))


def _global_avg_pool(node: Node) -> nn.Module:
    if len(node.sources[0].shape) == 3:  # this one keeps the gradient channels-last
        return Function(lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1))
    return Function(lambda x: x.reshape(*x.shape[:2], -1).mean(2))


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    **FORMULA_BUILDERS,
    "dense": lambda node, **own: (Adapted if "adapter" in own else Dense)(node, **own),
    "conv1d": _convolution(nn.Conv1d),
    "conv2d": _convolution(nn.Conv2d),
    "conv_transpose2d": _convolution(nn.ConvTranspose2d),
    "max_pool1d": _pool(nn.MaxPool1d),
    "max_pool2d": _pool(nn.MaxPool2d),
    "avg_pool1d": _pool(nn.AvgPool1d),
    "avg_pool2d": _pool(nn.AvgPool2d),
    "global_avg_pool": _global_avg_pool,
    "upsample": lambda node, scale: nn.Upsample(scale_factor=scale),
    "batch_norm": BatchNorm,
    "layer_norm": lambda node, **rest: nn.LayerNorm(_width(node), **rest),
    "rms_norm": _rms_norm,
    "group_norm": lambda node, groups, **rest: nn.GroupNorm(groups, _channels(node), **rest),
    "normalize": Normalize,
    "dropout": _as_is(nn.Dropout),
    "embedding": lambda node, count, width, weight=None, padding_idx=None: nn.Embedding(
        count, width, padding_idx
    ),
    "position_embedding": PositionEmbedding,
    "lstm": _recurrence(nn.LSTM),
    "gru": _recurrence(nn.GRU),
    "attention": SelfAttention,
    "attend": Attend,
    "rotary": lambda node, **arguments: Function(partial(rotary, **arguments)),
    "log_mel": lambda node, **_: Function(partial(log_mel, **vars(node.layer))),
    "relu": _as_is(nn.ReLU),
    "relu6": _as_is(nn.ReLU6),
    "leaky_relu": _as_is(nn.LeakyReLU),
    "gelu": _as_is(nn.GELU),
    "silu": _as_is(nn.SiLU),
    "tanh": _as_is(nn.Tanh),
    "sigmoid": _as_is(nn.Sigmoid),
    "hardswish": _as_is(nn.Hardswish),
    "softmax": lambda node, axis=-1: nn.Softmax(batched_axis(axis)),
    "log_softmax": lambda node, axis=-1: nn.LogSoftmax(batched_axis(axis)),
    "flatten": _reshape,
    "reshape": _reshape,
    "transpose": lambda node, axes: Function(lambda x: x.permute(0, *map(batched_axis, axes))),
    "last": lambda node: Function(lambda x: x[:, -1]),
}
