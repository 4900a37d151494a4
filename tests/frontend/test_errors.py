"""Error text. Each file in mistakes/ holds faulty specs, with a line of `---` between them."""

import pickle
from pathlib import Path

import pytest

from compiler import limits
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from runtime.errors import UserError

MISTAKES = sorted(Path(__file__).with_name("mistakes").glob("*.tvmnet"))


def refusal(text, overrides=None):
    with pytest.raises(SpecError) as caught:
        read_network(text, "m.tvmnet", overrides)
    return caught.value


def model(body):
    return f"model m {{ input x: f32[4]; {body} }}"


@pytest.mark.parametrize("path", MISTAKES, ids=lambda path: path.stem)
def test_error_text(path, golden):
    specs = path.read_text(encoding="utf-8").split("---\n")
    golden(f"errors/{path.stem}.txt", "---\n".join(f"{refusal(spec)}\n" for spec in specs))


def test_override_error_text(golden):
    untrained = "let width = 4\n" + model("dense(width)")
    trained = untrained + "\ntrain { batch = 2; loss = mse; optimizer = sgd }"
    errors = [
        refusal(trained, {"widht": "8"}),
        refusal(trained, {"width": "0", "optimizer": "sdg(lr=0.1)"}),
        refusal(trained, {"update": "fc.*"}),
        refusal(trained, {"memory": ""}),
        refusal(untrained, {"epochs": "2"}),
        refusal(trained, {"channels": "0.25"}),
        refusal(trained, {'for "*" { channels': "0.25 }"}),
    ]
    golden("errors/overrides.txt", "---\n".join(f"{error}\n" for error in errors))


def test_is_a_user_error_that_can_cross_processes():
    error = refusal(model("rellu"))
    assert isinstance(error, UserError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_caret_lines_up_after_tabs_and_in_long_lines():
    for padding in ("\t\t", "relu; " * 500):
        *_, source, carets, _ = str(refusal(model(f"{padding}rellu; {padding}"))).splitlines()
        assert source[carets.index("^") :].startswith("rellu")
        assert carets.count("^") == len("rellu")
        assert len(source) < 300


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in str(refusal(model('dense("\x1b[2J")')))


CHAIN = "".join(f"block b{i} {{ b{i + 1} }}\n" for i in range(100)) + "block b100 { relu }\n"
DOUBLING = "".join(f"block b{i} {{ b{i + 1}; b{i + 1} }}\n" for i in range(50)) + "block b50 {}\n"
PATTERNS = "train { batch = 1; loss = mse; optimizer = sgd; update = [" + '"*",' * 257 + "] }"
PAST_LIMITS = {
    "limit of 1 MiB": "#" * (limits.FILE_SIZE + 1),
    "limit of 200,000 tokens": model("a;" * 500_000),
    "brackets nest deeper": model("dense" + "(" * 100_000),
    "block calls nest deeper": CHAIN + model("b0"),
    "expanding takes more": DOUBLING + model("b0"),
    "this name has": model("a" * 101),
    "this number has": model(f"dense({'9' * 5000})"),
    "this string has": f'let s = "{"a" * 1001}"',
    "this list has": f"let l = [{'1,' * 4097}]",
    "at most 256 inputs": model("".join(f"input x{i}: f32[1];" for i in range(256))),
    "at most 8 varying axes": model("".join(f"input x{i}: f32[..4];" for i in range(9))),
    "powers and indexing nest": model("y = x" + " ** x" * 10_000),
    "this formula nests": model("y = " + "x + 2 * -exp(" * 30 + "x" + ")" * 30),
    "limit of 20,000 layers": model("y = x" + " + x" * 20_001),
    "at most 256 patterns": model("dense(1)") + "\n" + PATTERNS,
}


@pytest.mark.parametrize("words", PAST_LIMITS)
def test_past_a_limit(words):
    assert words in str(refusal(PAST_LIMITS[words]))


def test_up_to_the_limits():
    assert len(read_network(model(f"repeat {limits.LAYERS} {{ relu }}")).nodes) == limits.LAYERS
    assert read_network(model(f"dense({'+'.join(['1'] * 5000)})")).output.shape == (5000,)
    # The deepest expression, in the deepest call, stays within Python's stack.
    depth = limits.NESTING - 2
    blocks = "".join(f"block b{i} {{ b{i + 1} }}\n" for i in range(depth))
    deep = "1 * -dim(in, 0 + 0 * -" * depth + "1" + ")" * depth
    network = read_network(f"{blocks}block b{depth} {{ dense(0 - {deep}) }}\n{model('b0')}")
    assert network.output.shape == (4,)


def test_errors_are_capped():
    assert len(refusal(model("rellu; " * 100)).diagnostics) == limits.ERRORS
    assert len(refusal("?\n" * 100).diagnostics) == limits.SYNTAX_ERRORS
