"""Random valid specs, each decided by its seed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from random import Random

from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.sizes import largest
from tests.parity.generator.draft import ACTIVATIONS, CHANNELS, Draft
from tests.parity.generator.formulas import Formulas
from tests.parity.generator.layers import random_attention, random_layer
from tests.parity.generator.training import finished

_MOST_MODELS, _TRIES_AT_A_LOSS = 5, 20


def random_spec(seed: int, redraws: int = 0) -> str:
    random = Random(f"{seed} {redraws}")
    for _ in range(_MOST_MODELS):  # one may have no parameter that a loss could reach
        draft = _random_model(random)
        if has_head := seed % 8 == 5:
            draft.extend(partial(_head, draft))
        for _ in range(_TRIES_AT_A_LOSS):
            text = finished(draft, has_head)
            with suppress(SpecError):
                read_network(text)
                return text
    raise AssertionError(f"no valid spec was found; the last was\n{text}")


def _head(draft: Draft) -> list[str]:
    return [f"dense({draft.pick([2, 9, 39, 70, 203])}, bias={draft.flag(0.5)})"]


def _random_model(random: Random) -> Draft:
    draft = _Model(random)
    if "z" in draft.labels:
        draft.extend(lambda: [f"other: {random_layer(draft)} <- z", draft.joining("other", "x")])
    for _ in range(draft.random.randint(2, 4)):
        draft.grow()
    if draft.chance(0.4):
        draft.extend(lambda: [draft.pick(["flatten", "global_avg_pool", "mean(0)", "last"])])
    while not draft.network().parameters:
        draft.extend(lambda: [random_layer(draft)]) or draft.formula()
    return draft


class _Model(Draft):
    def grow(self) -> None:
        plain = *[self.run] * 4, self.residual, self.checkpoint, self.branch
        open_ended = *[self.formula] * 4, self.block, self.reuse, self.tie, self.noise
        open_ended += self.attend, self.shared, *[self.mask] * 3 * ("x" not in self.labels)
        self.pick(plain + open_ended)()
        label = self.name("v")
        self.statements.append(f"{label} = it")
        self.labels[label] = self.shape

    def run(self) -> None:
        """A few layers in a row, often in the order that the compiler fuses."""
        self.extend(lambda: [random_layer(self)])
        if self.shape and isinstance(self.shape[0], int) and self.chance(0.35):
            self.extend(lambda: ["batch_norm"])
        if self.chance(0.5):
            self.statements.append(self.pick(ACTIVATIONS))

    def formula(self) -> None:
        if self.chance(0.4):
            self.extend(lambda: [random_layer(self)])
        self.extend(lambda: Formulas(self).statements())

    def residual(self) -> None:
        body = self._body()
        forms = f"residual {body}", f"residual {body} shortcut {body}"
        self.extend(lambda: [self.pick([*forms, forms[0]])])

    def checkpoint(self) -> None:
        start = len(self.statements)
        for _ in range(self.random.randint(1, 2)):
            self.grow()
        body = self.statements[start:]
        segments = f"(segments={min(len(body), 2)}, last={self.flag(0.5)})"
        head = self.pick(["checkpoint", f"checkpoint{segments}"])
        self.statements[start:] = [f"{head} {{ {'; '.join(body)} }}"]

    def branch(self) -> None:
        name, labels = self.name("b"), [*self.labels]
        if labels:
            self.extend(
                lambda: [f"{name}: {random_layer(self)}", self.joining(name, self.pick(labels))]
            )

    def joining(self, name: str, earlier: str) -> str:
        sources = [name, earlier, *[self.pick([name, earlier])] * self.chance(0.2)]
        self.random.shuffle(sources)
        join = self.pick(["add", "add", "mul", "concat", "concat(axis=-1)"])
        return f"{join} <- {', '.join(sources)}"

    def block(self) -> None:
        """One with two sources, called once or twice."""
        name, formulas, labels = self.name("mix"), Formulas(self), self.labels
        alike = [label for label, shape in labels.items() if shape == self.shape]
        self.labels = {}  # a block cannot see them
        formula = f"{formulas.elementwise(['left', 'right'])} + share * sin(right - in / 2)"
        self.labels = labels
        body = "; ".join([*formulas.declarations, f"mixed = {formula}"])
        self.blocks.append(f"block {name}(share) <- left, right {{ {body} }}\n")
        for share in (0.5, -1)[: self.pick([1, 1, 2])]:
            self.extend(
                lambda share=share: [f"{name}({share}) <- it, {self.pick(alike or ['it'])}"]
            )

    def reuse(self) -> None:
        """On its own result if that fits, or else on another value like its source."""
        source, name, shape = self.name("v"), self.name("r"), self.shape
        alike = [label for label, own in self.labels.items() if own == shape]
        self.statements.append(f"{source} = it")
        body, again = self._body(), self.name("r")
        self.statements.append(f"{name}: {body}")
        if not (self.chance(0.5) and self.extend(lambda: [f"reuse({name})"])):
            other = f"{self.name('f')} = cos({self.pick([source, *alike])})"
            self.extend(lambda: [other, f"{again}: reuse({name})", self.joining(again, name)])

    def tie(self) -> None:
        """Uses a matrix again, in a layer or in a formula, as it lies or transposed."""
        if not (self.shape and isinstance(self.shape[-1], int)):
            self.formula()
            return
        if not self._uses_of_matrices() or self.chance(0.3):
            width = self.pick([largest(self.shape[-1]), self.pick(CHANNELS)])
            self.extend(lambda: [f"{self.name('d')}: dense({width})", "tanh"])
        if uses := self._uses_of_matrices():
            self.extend(lambda: [self.pick(uses)])

    def shared(self) -> None:
        """Layers and formulas on a value that is the same for all samples, which then joins in."""
        before, name, shape = self.name("v"), self.name("p"), self.shape
        declaration = f"param {name}: f32{[*map(largest, shape)]} = normal(1)"
        self.statements += [f"{before} = it", declaration, f"{self.name('v')} = {name}"]
        self.pick([self.run, self.formula, self.formula])()
        result = self.name("v")
        self.statements.append(f"{result} = it")
        joined, others = f"{self.name('f')} = {before}", (f"@ {result} / 4", f"* {result}")
        if not self.extend(
            lambda: [self.pick([self.joining(result, before), f"{joined} {self.pick(others)}"])]
        ):
            self.statements.append(f"{joined} + mean(sin({result}))")

    def mask(self) -> None:
        """Compares the tokens."""
        test = f"{self.pick(['==', '!=', '<', '>='])} {self.pick([1, 0.5])}"
        tokens = "x[:, None]", "x[0]", "x[-1:]", "x[None]", "x"
        forms = "it * ({} {})", "where({} {}, it, 0.3 - it)"
        self.extend(
            lambda: [f"{self.name('f')} = {self.pick(forms).format(self.pick(tokens), test)}"]
        )

    def noise(self) -> None:
        name = self.name("n")
        if self.chance(0.4):
            self.extend(lambda: [random_layer(self)])
        self.random_labels.append(name)
        if self.chance(0.5):
            self.statements.append(f"{name}: dropout({self.pick([0.1, 0.25, 0.5])})")
        else:
            mean = self.name("v")
            noisy = f"{self.name('f')} = {mean} + sigmoid({mean}) * {name}"
            self.statements += [f"{mean} = it", f"{name} = randn_like(it)", noisy]

    def attend(self) -> None:
        if len(self.shape) != 2 or not isinstance(self.shape[1], int):
            self.extend(lambda: [self.pick(["transpose([1, 0])", "mean(1)", "reshape([-1, 1])"])])
        self.extend(lambda: random_attention(self))

    def _body(self) -> str:
        """Statements that fit here, in braces. They are not kept."""
        start = len(self.statements)
        self.pick([self.run, self.run, self.formula])()
        body = "; ".join(self.statements[start:] or ["tanh"])
        del self.statements[start:]
        return f"{{ {body} }}"

    def _uses_of_matrices(self) -> list[str]:
        uses, width = [], self.shape[-1]
        for name, parameter in self.network().parameters.items():
            match parameter.shape:
                case rows, columns:
                    if columns == width:
                        uses += [f'dense({rows}, weight="{name}")'] * 2
                    if rows == width:
                        uses.append(f"{self.name('f')} = it @ {name}")
        return uses
