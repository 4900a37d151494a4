"""Feeds random specs to the front end: each must give a sound model or a located error.

python -m tests.frontend.fuzzer --seconds 600 --seed 1000
"""

import argparse
import itertools
import random
import re
import time
from collections import Counter
from pathlib import Path

from compiler import limits
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.elaborate.calls import signature_of
from compiler.elaborate.train import SETTINGS
from compiler.layers import LAYERS
from compiler.layers.indexing import Index
from compiler.package.metadata import describe
from compiler.package.tables import layer_table
from compiler.sizes import evaluate, most_elements
from compiler.syntax import decode, format_ast, parse
from compiler.training.losses import Loss

HERE = Path(__file__).parent
CORPUS = [
    spec
    for path in sorted([*HERE.glob("mistakes/*.tvmnet"), *HERE.parents[1].glob("specs/*.tvmnet")])
    if path.stem != "limits"  # these take long to refuse, and their mutants say nothing new
    for spec in path.read_text(encoding="utf-8").split("---\n")
]
TOKEN = re.compile(r"\w+|\s+|.")
WORDS = sorted({token for spec in CORPUS for token in TOKEN.findall(spec)} | LAYERS.keys())
EXTREMES = [
    *["0", "-1", "0.5", "1e308", "1e-320", "2147483647", "9223372036854775807", "65536", "3 TiB"],
    *["true", '""', '"same"', '"["', "[]", "[1]", "[-1, 2]", "[1, 0]", "[0.9, 0.99]", "adam", "n"],
    *['"i,i"', '"ij,kj->ik"', '"...i,...->i..."', '"ii,j"', "inf", "-inf", "pi", '"balanced"'],
    *["dim(x, 0)", "dim(in, -1)", "[dim(x, 0), -1]", "[-1, dim(x, -1)]", "[1 - dim(x, 0), -1]"],
]


def mutated(rng):
    tokens = TOKEN.findall(rng.choice(CORPUS))
    for _ in range(rng.randint(1, 4)):
        place, other = rng.randrange(len(tokens) + 1), rng.randrange(len(tokens) + 1)
        numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
        if numbers and rng.random() < 0.5:
            tokens[rng.choice(numbers)] = value(rng)
            continue
        inserted = [
            [],
            [rng.choice(WORDS)],
            tokens[other : other + 9],
            [chr(rng.randrange(0x2100))],
        ]
        tokens[place : place + rng.choice([0, 1, 1, 5])] = rng.choice(inserted)
    content = "".join(tokens).encode()
    if rng.random() < 0.05:
        content = content[: rng.randint(0, len(content))] + rng.randbytes(rng.randrange(4))
    return decode(content)


def value(rng):
    if rng.random() < 0.1:
        return f"({value(rng)} {rng.choice(['+', '-', '*', '/', '//'])} {value(rng)})"
    return rng.choice(EXTREMES) if rng.random() < 0.2 else str(rng.randint(1, 3))


def call(rng, name, kind):
    arguments = signature_of(kind).items()
    given = [f"{key}={value(rng)}" for key, needed in arguments if needed or rng.random() < 0.15]
    return f"{name}({', '.join(given)})"


def formula(rng, labels, depth=0):
    def inner():
        return formula(rng, labels, depth + 1)

    match rng.randrange(6) if depth < 3 else 0:
        case 1:
            return value(rng)
        case 2 | 3:
            symbol = rng.choice(["+", "-", "*", "/", "**", "@", "<", "==", "//"])
            return f"({inner()} {symbol} {inner()})"
        case 4:
            bounds = ["", "", "", "1", "-1", "2", "-4", "dim(x, 0)"]
            forms = [
                value(rng),
                "...",
                "None",
                *(":".join(rng.choices(bounds, k=k)) for k in (2, 2, 3)),
            ]
            return f"{inner()}[{', '.join(rng.choices(forms, k=rng.randint(1, 2)))}]"
        case 5:
            name, kind = rng.choice(list(LAYERS.items()))
            sources = ", ".join(inner() for _ in range(kind.arity or 2))
            return call(rng, name, kind).replace("(", f"({sources}, ", 1)
    return rng.choice([*labels, "it"])


def statement(rng, labels, depth=0):
    sources = rng.random() < 0.1
    if rng.random() < 0.3:
        label = f"v{len(labels)}"
        forms = [f"{label} = {formula(rng, labels)}"] * 4
        forms += [f"param {label}: f32[{value(rng)}, {value(rng)}] = {value(rng)}"]
        labels.append(label)
        return rng.choice(forms)
    if rng.random() < 0.1:
        thing = f"reuse({rng.choice(labels)})"
    elif depth < 3 and rng.random() < 0.25:
        heads = ["", f"repeat {value(rng)}", "residual", "residual {} shortcut", "checkpoint"]
        head = rng.choice([*heads, f"checkpoint({value(rng)})"])
        body = "; ".join(statement(rng, labels, depth + 1) for _ in range(rng.randrange(4)))
        thing = f"{head} {{ {body} }}"
    elif rng.random() < 0.1:
        thing = "unit"
    else:
        name, kind = rng.choice(list(LAYERS.items()))
        thing, sources = call(rng, name, kind), sources if kind.arity == 1 else kind.arity or 2
    thing += f" <- {', '.join(rng.choices(labels, k=sources))}" * bool(sources)
    if rng.random() < 0.4:
        labels.append(f"v{len(labels)}")
        return f"{labels[-1]}: {thing}"
    return thing


def generated(rng):
    """Grows a model by statements. Most faulty ones are taken back, so that it gets deep."""

    def shape():
        sizes = rng.choices(["1", "2", "6", "6", "..6", "..6", value(rng)], k=rng.randrange(4))
        return f"[{', '.join(sizes)}]"

    labels = ["x", "y"]
    text = f"""let n = {rng.randint(1, 3)}
        block unit {{ {statement(rng, ["in"])} }}
        model m {{ input x: {rng.choice(["f32"] * 5 + ["i32"])}{shape()}; input y: f32{shape()}"""
    for _ in range(rng.randint(1, 8)):
        more_labels = labels.copy()
        longer = f"{text}\n{statement(rng, more_labels)}"
        if rng.random() < 0.05 or outcome(longer + "}") == "model":
            text, labels = longer, more_labels
    loss = rng.choice(["mse", "cross_entropy", f"nll(axis={value(rng)})"])
    if rng.random() < 0.5:
        values = ", ".join(formula(rng, labels, depth=2) for _ in range(2))
        loss = f"{rng.choice(list(Loss.kinds()))}({values}) + {formula(rng, labels, depth=2)}"
    return (
        text + "}\n" + f"train {{ batch = 2; loss = {loss}; optimizer = adam }}" * rng.randrange(2)
    )


def check_network(network):
    """What the back end relies on."""
    layer_table(describe(network))
    seen = {*network.inputs, *network.targets}
    for node in network.all_nodes:
        batch = network.batch if node.is_batched else 1
        assert seen.issuperset(node.sources) or not network.training
        seen.add(node)
        assert batch * most_elements(node.shape) <= limits.ELEMENTS
        assert all(min(parameter.shape, default=1) > 0 for parameter in node.parameters.values())
        for choose in (lambda n: network.least_lengths[n.name], lambda n: n.limit):
            # At any allowed lengths, the varying shape is what fixed sources would give.
            *sources, result = (
                tuple(evaluate(size, choose) for size in tensor.shape)
                for tensor in (*node.sources, node)
            )
            assert all(size > 0 for size in result)
            if node.layer.name == "reshape":
                assert most_elements(result) == most_elements(sources[0])
            elif not isinstance(node.layer, Index):  # its bounds may be lengths
                assert node.layer.infer(*sources) == result
    assert network.output in seen
    assert len({node.path for node in network.nodes}) == len(network.nodes)
    assert network.trained <= network.parameters.keys()
    assert bool(network.trained) == bool(network.training)
    for outer, inner in itertools.combinations(network.checkpoints[:50], 2):
        assert outer.start <= inner.start < inner.stop <= len(network.nodes)
        assert inner.stop <= outer.stop or outer.stop <= inner.start


def try_seed(seed):
    rng = random.Random(seed)
    text = rng.choice([mutated, mutated, generated])(rng)
    overrides = {}
    if rng.random() < 0.1:
        written = value(rng) if rng.random() < 0.7 else "".join(rng.choices(WORDS, k=3))
        overrides[rng.choice(["n", *SETTINGS])] = written
    return outcome(text, overrides)


def outcome(text, overrides=None):
    try:
        format_ast(parse(text))
        check_network(read_network(text, overrides=overrides))
    except SpecError as error:
        assert re.match(r"error: .+\n +--> .+:\d+:\d+\n.+\n.+\n +\| +\^", str(error)), text
        assert all(d.span.start <= len(d.span.source.text) for d in error.diagnostics), text
        return "error"
    except Exception as fault:
        fault.add_note(f"overrides {overrides}:\n{text}")
        raise
    return "model"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    seeds = itertools.takewhile(
        lambda _: time.monotonic() < deadline, itertools.count(arguments.seed)
    )
    print(dict(Counter(map(try_seed, seeds))))


if __name__ == "__main__":
    main()
