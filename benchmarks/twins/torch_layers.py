"""The PyTorch module for each layer of the language."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.axes import batched_axis, reshaped_sizes
from compiler.network import Node
from compiler.sizes import largest


class Function(nn.Module):
    """A layer that PyTorch offers only as a function."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *sources: Tensor) -> Tensor:
        return self.function(*sources)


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
        query, key, value = (
            part.view(*x.shape[:2], self.num_heads, self.head_dim).transpose(1, 2)
            for part in projected.chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        joined = mixed.transpose(1, 2).flatten(2)
        return functional.linear(joined, self.out_proj.weight, self.out_proj.bias)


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


def _batch_norm(node: Node, **arguments: Any) -> nn.Module:
    by_rank = nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    module = by_rank[len(node.shape) - 1](_channels(node), **arguments)
    module.num_batches_tracked = None
    return module


def _rms_norm(node: Node, eps: float = torch.finfo(torch.float32).eps) -> nn.Module:
    """PyTorch's default follows the type, and a twin in float64 must keep that of float32."""
    return nn.RMSNorm(_width(node), eps)


def _broadcast(operation: Callable[[Tensor, Tensor], Tensor], node: Node) -> nn.Module:
    rank = len(node.shape) + 1

    def aligned(x: Tensor) -> Tensor:
        return x if x.dim() == rank else aligned(x.unsqueeze(1))

    return Function(lambda *sources: reduce(operation, map(aligned, sources)))


def _reshape(node: Node, **_: Any) -> nn.Module:
    sizes_for = reshaped_sizes(node)
    return Function(lambda x: x.reshape(sizes_for(x.shape)))


def _global_avg_pool(node: Node) -> nn.Module:
    if len(node.sources[0].shape) == 3:  # this one keeps the gradient channels-last
        return Function(lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1))
    return Function(lambda x: x.reshape(*x.shape[:2], -1).mean(2))


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "dense": lambda node, out, **rest: nn.Linear(_width(node), out, **rest),
    "conv1d": _convolution(nn.Conv1d),
    "conv2d": _convolution(nn.Conv2d),
    "conv_transpose2d": _convolution(nn.ConvTranspose2d),
    "max_pool1d": _pool(nn.MaxPool1d),
    "max_pool2d": _pool(nn.MaxPool2d),
    "avg_pool1d": _pool(nn.AvgPool1d),
    "avg_pool2d": _pool(nn.AvgPool2d),
    "global_avg_pool": _global_avg_pool,
    "upsample": lambda node, scale: nn.Upsample(scale_factor=scale),
    "batch_norm": _batch_norm,
    "layer_norm": lambda node, **rest: nn.LayerNorm(_width(node), **rest),
    "rms_norm": _rms_norm,
    "group_norm": lambda node, groups, **rest: nn.GroupNorm(groups, _channels(node), **rest),
    "normalize": Normalize,
    "dropout": _as_is(nn.Dropout),
    "embedding": lambda node, count, width: nn.Embedding(count, width),
    "position_embedding": PositionEmbedding,
    "lstm": _recurrence(nn.LSTM),
    "gru": _recurrence(nn.GRU),
    "attention": SelfAttention,
    "relu": _as_is(nn.ReLU),
    "relu6": _as_is(nn.ReLU6),
    "leaky_relu": _as_is(nn.LeakyReLU),
    "gelu": _as_is(nn.GELU),
    "silu": _as_is(nn.SiLU),
    "tanh": _as_is(nn.Tanh),
    "sigmoid": _as_is(nn.Sigmoid),
    "hardswish": _as_is(nn.Hardswish),
    "softmax": lambda node: nn.Softmax(-1),
    "log_softmax": lambda node: nn.LogSoftmax(-1),
    "flatten": _reshape,
    "reshape": _reshape,
    "transpose": lambda node, axes: Function(lambda x: x.permute(0, *map(batched_axis, axes))),
    "mean": lambda node, axis: Function(lambda x: x.mean(batched_axis(axis[0]))),
    "last": lambda node: Function(lambda x: x[:, -1]),
    "add": partial(_broadcast, torch.add),
    "mul": partial(_broadcast, torch.mul),
    "concat": lambda node, axis=0: Function(lambda *parts: torch.cat(parts, batched_axis(axis))),
}
