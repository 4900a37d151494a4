"""Builds a spec as a user would, and checks everything that it computes against PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import Batch, draw_batch, sized, training_of
from compiler.elaborate import read_network
from compiler.layers.parameters import Constant
from compiler.network import Network
from compiler.sizes import Length, Shape, evaluate
from runtime.errors import NonFiniteError
from runtime.executors.base import OUTPUT, output_name
from runtime.executors.pool import Pool
from runtime.model import Model
from tests.parity.ragged import flat
from tests.parity.reference import Arrays, Expected, Reference
from tests.parity.update_reference import RUN_LENGTH, AverageReference, UpdateReference

BatchEdit = Callable[[Batch], Batch]


def spec(inputs: str, body: str, *groups: str, **settings: object) -> str:
    """A whole spec from its parts: `spec("x: f32[5]", "dense(3); relu", loss="l1")`."""
    settings = {"batch": 5, "loss": "mse", "optimizer": "sgd(lr=0.05)"} | settings
    fed = (declared.strip() for declared in inputs.split(";"))
    declarations = "".join(f"  {'input ' * (not one.startswith('target '))}{one}\n" for one in fed)
    train = "; ".join([*(f"{name} = {value}" for name, value in settings.items()), *groups])
    return f"model case {{\n{declarations}  {body}\n}}\ntrain {{ {train} }}\n"


@contextmanager
def built(spec_text: str, **build_options: Any) -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        source = Path(directory, "case.tvmnet")
        source.write_text(spec_text)
        yield compiler.build(source, out=Path(directory, "artifact"), **build_options)


@contextmanager
def loaded(artifact: Path, threads: int | None = None) -> Iterator[Any]:
    """On exactly `threads` threads. For users that is a ceiling, which small models miss."""
    used, run = set(), Pool.run

    def counting_run(pool: Pool, entry: int, count: int) -> None:
        used.add(count)
        run(pool, entry, count)

    with pytest.MonkeyPatch.context() as patch:
        if threads:
            patch.setattr("runtime.executors.static._LEAST_FLOPS_FOR_THREAD", 1e-3)
            patch.setattr(Pool, "run", counting_run)
        with runtime.load(artifact, threads=threads) as model:
            yield model
    assert used == ({threads} if threads else set())


def assert_matches_pytorch(
    spec_text: str,
    *,
    target: str = "native",
    executor: str = "static",
    threads: int | None = None,
    seed: int = 0,
    parameters: Arrays | None = None,
    edit: BatchEdit | None = None,
) -> None:
    """Check outputs, losses, gradients, updates and statistics over several steps.

    `parameters` replaces some starting values, and `edit` rewrites each random batch.
    """
    with (
        built(spec_text, target=target, executor=executor) as artifact,
        loaded(artifact, threads) as model,
    ):
        assert_model_matches(model, read_network(spec_text), seed, parameters, edit)


def assert_model_matches(
    model: Any,
    network: Network,
    seed: int = 0,
    parameters: Arrays | None = None,
    edit: BatchEdit | None = None,
) -> None:
    """Every step starts PyTorch from the model's own parameters, so errors do not compound."""
    rng = np.random.default_rng(seed)
    reference, updates = Reference(network), UpdateReference(network)
    averaging = AverageReference(network)
    model.set_params({**_unsettled_constants(network, rng), **(parameters or {})})
    if (schedule := training_of(network).schedule) and schedule.needs_run_length:
        model._engine.set_run_length(RUN_LENGTH)  # as `fit` would

    is_ragged = isinstance(model, Model) and not edit
    for step, (samples, lengths) in enumerate(_batch_sizes(network, rng, is_ragged)):
        batch = draw_batch(network, rng, samples, lengths)
        batch = edit(batch) if edit else batch
        where = f"step {step}, {samples} samples" + (f", lengths {lengths}" if lengths else "")
        before = model.get_params()
        averages = model.get_params(averaged=True) if network.averaged else before

        with _unless_reference_overflows(reference, averages, batch, training=False):
            outputs = model.predict(batch.inputs)
            actual = {"loss": model.evaluate(*batch)["loss"]}
        outputs = outputs if isinstance(outputs, dict) else {OUTPUT: outputs}
        if batch.is_ragged:
            outputs = {
                name: _joined(one, network.outputs[name].shape, lengths, samples)
                for name, one in outputs.items()
            }
        actual |= {output_name(name): output for name, output in outputs.items()}
        expected = reference.expect(averages, batch, training=False, actual=actual)
        assert_close(actual, expected, f"evaluation mode at {where}")

        with _unless_reference_overflows(reference, before, batch, training=True):
            gradients, drawn = _gradients_and_draws(model, network, batch)
        assert_close(model.get_params(), _exactly(before), f"the state after reading at {where}")
        loss, after = model.step(*batch), model.get_params()
        actual = {f"gradient of {name}": gradient for name, gradient in gradients.items()}
        statistics = {
            name: after[name] for name, it in network.parameters.items() if it.is_statistic
        }
        expected = reference.expect(
            before, batch, True, drawn, actual | statistics | {"loss": loss}
        )
        wanted = {name: it for name, it in expected.items() if name.startswith("gradient of ")}
        assert_close(actual, wanted, f"gradients() at {where}")
        assert_close({"loss": loss}, {"loss": expected["loss"]}, f"step() at {where}")

        # Where both gradients are exactly zero, as in an unused embedding row, nothing is in doubt.
        doubtful = {}
        for name, gradient in gradients.items():
            value, tolerance = expected[f"gradient of {name}"]
            doubtful[name] = Expected(value, tolerance * ((value != 0) | (gradient != 0)))
        updated = updates.expect(before, doubtful, batch)
        expected = _exactly(before) | {name: expected[name] for name in statistics} | updated
        assert_close(after, expected, f"the state after step() at {where}")

        if network.averaged:
            expected = _exactly(after | {name: averages[name] for name in network.averaged})
            expected |= averaging.expect(averages, after) if updated else {}
            assert_close(model.get_params(averaged=True), expected, f"the averages at {where}")


@contextmanager
def _unless_reference_overflows(
    reference: Reference, state: Arrays, batch: Batch, training: bool
) -> Iterator[None]:
    """A NaN that the debug executor finds is the model's fault only if PyTorch has none."""
    try:
        yield
    except NonFiniteError:
        reference.expect(state, batch, training)
        raise


def _joined(output: Any, shape: Shape, lengths: Mapping[str, Any], samples: int) -> Any:
    """The samples' results end to end, once each is seen to have its own shape."""
    each = (
        {name: own[number] if isinstance(own, list) else own for name, own in lengths.items()}
        for number in range(samples)
    )
    assert [np.shape(one) for one in output] == [sized(shape, own) for own in each]
    return flat(output)


def _exactly(arrays: Arrays) -> dict[str, Expected]:
    return {name: Expected(value, 0.0) for name, value in arrays.items()}


def _gradients_and_draws(
    model: Any, network: Network, batch: Batch
) -> tuple[Arrays, dict[int, Any]]:
    """Also the results of the random layers, over all pieces. Each must be an output."""
    names = {node: name for name, node in network.outputs.items()}
    random = {
        number: names[node]
        for number, node in enumerate(network.all_nodes)
        if node.layer.is_random and getattr(node.layer, "p", 1)
    }
    if not random:
        return model.gradients(*batch), {}
    executor, pieces = model._engine.executor, []

    def recording_run(*arguments: Any, run: Any = executor.run) -> Any:
        loss = run(*arguments)
        pieces.append({number: executor.output(name).copy() for number, name in random.items()})
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "run", recording_run)
        gradients = model.gradients(*batch)
    return gradients, {number: np.concatenate([one[number] for one in pieces]) for number in random}


def assert_close(actual: Mapping[str, Any], expected: Mapping[str, Expected], where: str) -> None:
    assert actual.keys() == expected.keys(), (
        f"{where}: missing {sorted(expected.keys() - actual.keys())}, "
        f"unexpected {sorted(actual.keys() - expected.keys())}"
    )
    faults = [fault for name in expected if (fault := _fault(name, actual[name], expected[name]))]
    agreeing = len(expected) - len(faults)
    assert not faults, "\n  ".join([f"{where} ({agreeing} other tensors agree):", *faults])


def _fault(name: str, actual: Any, expected: Expected) -> str | None:
    actual, (value, tolerance) = np.asarray(actual), expected
    if actual.shape != value.shape:
        return f"{name} has shape {actual.shape}, expected {value.shape}"
    if not np.isfinite(tolerance).all():
        return f"{name} is not finite in the reference, so nothing can match it"
    excess = np.abs(actual - value) - tolerance
    if (excess <= 0).all():
        return None
    excess = np.nan_to_num(excess, nan=np.inf)
    worst = np.unravel_index(np.argmax(excess), value.shape)
    return (
        f"{name} {list(value.shape)}: {np.sum(excess > 0)} of {value.size} wrong, worst at "
        f"{list(map(int, worst))}: {actual[worst]:.8g}, expected {value[worst]:.8g} "
        f"within {np.broadcast_to(tolerance, value.shape)[worst]:.2g}"
    )


def _unsettled_constants(network: Network, rng: np.random.Generator) -> Arrays:
    """Values near those that start as all 0 or all 1, which would hide a mix-up."""
    return {
        name: rng.uniform(-0.4, 0.4, parameter.shape).astype(np.float32) + parameter.initial.value
        for name, parameter in network.parameters.items()
        if isinstance(parameter.initial, Constant)
    }


def _batch_sizes(
    network: Network, rng: np.random.Generator, is_ragged: bool
) -> list[tuple[int, dict[str, Any]]]:
    """Full, short, least and full again, for four updates. Or every other is ragged."""
    training = training_of(network)
    limits: dict[str, int] = {}

    def note(length: Length) -> int:
        return limits.setdefault(length.name, length.limit)

    for source in (*network.inputs, *network.targets):
        for size in source.shape:
            evaluate(size, note)
    least = {name: network.least_lengths[name] for name in limits}
    between = {name: int(rng.integers(least[name], limits[name] + 1)) for name in limits}

    def at_least(samples: int, lengths: dict[str, int]) -> tuple[int, dict[str, int]]:
        # PyTorch refuses to train a batch norm on one value per channel.
        has_lone_value = any(
            node.uses_batch_statistics and np.prod(sized(node.shape[1:], lengths)) == 1
            for node in network.nodes
        )
        return max(samples, 1 + has_lone_value), lengths

    full = training.batch, limits
    short = at_least(training.batch * 2 // 3, between)

    def with_own_lengths(samples: int, lengths: dict[str, int]) -> tuple[int, dict[str, Any]]:
        names = (length.name for length in network.per_sample_lengths)
        return samples, lengths | {
            name: rng.integers(least[name], limits[name] + 1, samples).tolist() for name in names
        }

    sizes = [full, short, at_least(1, least), full]
    if is_ragged and network.per_sample_lengths:
        sizes[1::2] = (
            with_own_lengths(*full),
            with_own_lengths(at_least(short[0], least)[0], between),
        )
    return sizes * training.accumulate
