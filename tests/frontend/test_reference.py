"""docs/language.md says what the compiler does."""

import re
from pathlib import Path

import numpy as np
import pytest

import runtime
from benchmarks.workload import sized
from compiler import limits
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.elaborate.calls import construct, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import Report
from compiler.elaborate.train import SETTINGS
from compiler.layers import LAYERS
from compiler.syntax import parse_override
from compiler.training.losses import Loss
from compiler.training.optimizers import Optimizer
from compiler.training.schedules import Schedule
from tests.parity.harness import built

PAGE = (Path(__file__).parents[2] / "docs/language.md").read_text(encoding="utf-8")
KINDS = LAYERS | Loss.kinds() | Optimizer.kinds() | Schedule.kinds()


def fenced(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_examples_elaborate():
    networks = [read_network(example) for example in fenced("tvmnet")]
    widths = [network.output.shape[-1] for network in networks]
    assert widths == [10, 12, 32, 16, 3, 100, 3, 10, 3, 100, 16, 4, 1, 1]
    assert set(fenced("names")[0].split()) <= networks[0].parameters.keys()


@pytest.mark.parametrize("example", fenced("tvmnet"), ids=lambda text: read_network(text).name)
def test_examples_compile_and_run(example):
    network = read_network(example)
    x = {one.name: np.ones((2, *sized(one.shape, {})), one.dtype) for one in network.inputs}
    with built(example) as artifact, runtime.load(artifact) as model:
        output = model.predict(x)
    outputs = output if isinstance(output, dict) else dict.fromkeys(network.outputs, output)
    assert outputs.keys() == network.outputs.keys()
    for name, array in outputs.items():
        assert array.shape == (2, *sized(network.outputs[name].shape, {}))
        assert np.isfinite(array).all()


def test_the_error_shown_is_the_one_given():
    with pytest.raises(SpecError) as caught:
        read_network(fenced("tvmnet-error")[0], "model.tvmnet")
    assert [f"{caught.value}\n"] == fenced("error")


@pytest.mark.parametrize("name", KINDS)
def test_arguments_and_defaults(name):
    kind = KINDS[name]
    rows = "".join(re.findall(r"^\|.*\n", PAGE[PAGE.index("## Layers") :], re.MULTILINE))
    written = re.search(rf"`{name}(?:\((.*?)\))?`", rows)
    arguments = re.findall(r"(\w+)(?:=(\[.*?\]|[^,]+))?", written[1] or "")
    assert [(key, not default) for key, default in arguments] == list(signature_of(kind).items())

    def made(with_defaults):
        sample = {"transpose": "[0]", "reshape": "[2]", "einsum": '"i,i"'}.get(name, "2")
        given = [
            f"{key}={default or sample}"
            for key, default in arguments
            if (with_defaults and default != "…") or not default
        ]
        call = parse_override(name, f"{name}({', '.join(given)})")
        return construct(kind, call, Evaluator(Report(), {"kernel": 2, "heads": 2}))

    assert made(with_defaults=True) == made(with_defaults=False)


def test_every_setting_and_limit_is_listed():
    assert all(f"\n| `{setting}` |" in PAGE for setting in SETTINGS)
    stated = {int(n.replace(",", "")) for n in re.findall(r"\| ([\d,]+) \|\n", PAGE)}
    in_words = {limits.FILE_SIZE, limits.INTEGER, limits.ERRORS, limits.SYNTAX_ERRORS}
    assert stated == {value for key, value in vars(limits).items() if key.isupper()} - in_words
