"""The JAX twin, which the benchmarks time, computes what the PyTorch twin computes."""

from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from benchmarks.twins.jax_model import JaxTwin  # noqa: E402
from benchmarks.twins.jax_scope import is_within_jax_scope, sole_loss  # noqa: E402
from benchmarks.twins.jax_training import mean_loss  # noqa: E402
from benchmarks.workload import Batch  # noqa: E402
from compiler.elaborate import read_network  # noqa: E402
from tests.parity import cases  # noqa: E402
from tests.parity.harness import assert_model_matches  # noqa: E402
from tests.parity.stand_in import starting_parameters  # noqa: E402


class JaxStandIn:
    """The twin behind the API of a loaded artifact."""

    def __init__(self, network):
        self.network = network

    def set_params(self, arrays):
        self.twin = JaxTwin(self.network, starting_parameters(self.network) | arrays)
        self._forward = jax.jit(partial(self.twin.forward, training=False))
        self._gradients = jax.jit(jax.grad(self.twin.loss, has_aux=True))

    def get_params(self):
        return self.twin.exported(self.twin.state.trained | self.twin.state.fixed)

    def predict(self, x):
        inputs, _ = self.twin.place(Batch(x, np.zeros(0)))
        return self._forward(self.twin.state.trained, self.twin.state, inputs)[0]

    def evaluate(self, x, y):
        return {"loss": jax.jit(partial(mean_loss, sole_loss(self.network)[0]))(self.predict(x), y)}

    def gradients(self, x, y):
        state, batch = self.twin.state, self.twin.place(Batch(x, y))
        return self.twin.exported(self._gradients(state.trained, state, batch)[0])

    def step(self, x, y):
        return self.twin.step(self.twin.place(Batch(x, y)))


@pytest.mark.parametrize(
    "name", ["conv_transpose2d", "several_inputs", "l1_adamw_cosine_clipped", "only_the_head"]
)
def test_matches_pytorch(name):
    network = read_network((cases.LAYERS | cases.TRAINING | cases.FROZEN)[name])
    assert is_within_jax_scope(network)
    assert_model_matches(JaxStandIn(network), network)
