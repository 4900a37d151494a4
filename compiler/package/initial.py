"""Draws the parameters that a model starts from."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from compiler.layers.parameters import Constant, Normal, Parameter, Uniform
from compiler.network import Network
from runtime.artifact.streams import Blocks, Stream, Streamed, Tensors, block_shapes


def initial_parameters(network: Network) -> Tensors:
    """Each depends only on the seed, its name and its shape."""
    return dict(Streamed(initial_streams(network, network.parameters)))


def initial_streams(network: Network, names: Iterable[str]) -> dict[str, Stream]:
    """The same values, drawn only as they are written."""
    seed = network.seed
    parameters = network.parameters
    return {
        name: Stream(parameters[name].shape, partial(_blocks, parameters[name], seed, name))
        for name in names
    }


def _blocks(parameter: Parameter, seed: int, name: str) -> Blocks:
    row = parameter.zero_row
    for block in _draw(parameter, seed, name):
        if row is not None:
            if 0 <= row < len(block):
                block[row] = 0
            row -= len(block)
        yield block


def _draw(parameter: Parameter, seed: int, name: str) -> Blocks:
    random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(name.encode())))
    for shape in block_shapes(parameter.shape):
        match parameter.initial:
            case Constant(value):
                yield np.full(shape, value, np.float32)
            case Normal(std):
                yield random.standard_normal(shape, np.float32) * np.float32(std)
            case Uniform(bound):
                values = random.random(shape, np.float32)
                values -= 0.5
                values *= 2 * bound
                yield values
