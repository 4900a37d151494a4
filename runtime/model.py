"""The Python API: a loaded artifact that checks its arguments and is safe to share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np

from runtime.batches import Batches, checked_batch, too_large
from runtime.data import Batch, Given, Options, Reading, open_evaluation
from runtime.data.request import Request
from runtime.data.slots import Array, as_array
from runtime.data.texts import warn_of
from runtime.errors import UserError, require_amount
from runtime.executors.base import OUTPUT, Executor
from runtime.familiar import Familiar
from runtime.generating import generate, is_text
from runtime.predicting import predict
from runtime.sampling import LENGTH, TEMPERATURE, Sampling
from runtime.scores.confusion import Confusion
from runtime.scores.measures import MOST_CLASSES, LossInTargetUnits
from runtime.scores.tally import Results
from runtime.store import open_engine

if TYPE_CHECKING:
    from runtime.training import Callback

_models: weakref.WeakSet[Model] = weakref.WeakSet()


class Model:
    """`x` is an array, a data frame, or a dict of them by input name.

    `y` is likewise by the name of each declared target, or None if the model has no target.
    An array is NumPy's or anything with DLPack. A list holds samples of different lengths, or
    texts for an artifact that has a tokenizer. All go through the stored reading.

    Calls from several threads take turns. A call that refuses its arguments has changed nothing.
    """

    def __init__(self, directory: str | os.PathLike[str], threads: int | None = None) -> None:
        self._engine, self._store = open_engine(directory, threads)
        self._signature = self._engine.signature
        self._follow(Reading.of(self._engine))
        # Re-entrant, so that a signal handler can save.
        self._lock = RLock()
        self._release = weakref.finalize(self._engine, self._engine.executor.close)
        self._release.atexit = False  # a daemon thread may still be inside a call
        _models.add(self)

    def step(self, x: Any, y: Any = None, *, lr: float | None = None) -> float:
        """Train on at most `batch` samples, and return their loss before the update."""
        rate = self._engine.settings.lr if lr is None else require_amount("lr", lr)
        with self._lock:
            batch, reading = self._training_batch(x, y)
            self._engine.weighing.require_class_weights()
            known = self._request.reading
            if reading.redrawn or (reading is not known and reading != known):
                self._keep(reading.as_stepped())
            scale = batch.target_scale
            own = LossInTargetUnits(self._signature, scale) if scale else None
            loss = self._engine.step(batch, rate, own)
            return own.mean if own else loss

    def gradients(self, x: Any, y: Any = None) -> dict[str, Array]:
        """The loss's gradient for each trained parameter, before clipping. Changes nothing."""
        with self._lock:
            return self._engine.gradients(self._training_batch(x, y)[0])

    def predict(self, x: Any) -> Any:
        """The output in evaluation mode, for any number of samples. Several come as a dict."""
        with self._lock:
            try:
                outputs = predict(self._engine, x, self._request, self._to_predict)
            except UserError as mistake:
                raise self._signature.for_prediction(mistake) from None
        return outputs.get(OUTPUT, outputs)

    def generate(self, prompt: Any = "", *arguments: Any, **options: Any) -> Any:
        """All that `stream` gives: the new text, or for a prompt of token ids a list of ids."""
        with self._lock:
            pieces = self.stream(prompt, *arguments, **options)
            return "".join(pieces) if is_text(prompt) else list(pieces)

    def stream(
        self,
        prompt: Any = "",
        length: int = LENGTH,
        temperature: float = TEMPERATURE,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        chat: bool = False,
        system: str | None = None,
        seed: int | None = None,
        end_tokens: Iterable[int] | None = None,
    ) -> Iterator[Any]:
        """What follows a text, a list of messages or token ids, as it comes.

        It ends after `length` tokens, or at one of `end_tokens`, which default to the model's.
        """
        sampling = Sampling.checked(length, temperature, top_k, top_p, seed)
        with self._lock:
            meta = self._store.meta
            pieces = generate(self._engine, meta, prompt, sampling, chat, end_tokens, system)

        def take_turn() -> object:
            with self._lock:
                return next(pieces, None)

        return iter(take_turn, None)

    def evaluate(self, x: Any, y: Any = None) -> dict[str, float]:
        """The mean `loss` in evaluation mode, and the other scores that apply."""
        return self._evaluate(x, y).scores

    def confusion(self, x: Any, y: Any = None) -> Confusion | dict[str, Confusion]:
        """Which classes are predicted for which. Several outputs give a dict by name."""
        found = {one.output: one for one in self._evaluate(x, y).confusions}
        if not found:
            raise UserError(f"no output of this model chooses one of up to {MOST_CLASSES} classes")
        return found.get(OUTPUT, found)

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int | None = None,
        valid: Any = None,
        *,
        valid_fraction: float | None = None,
        steps: int | None = None,
        lr: float | None = None,
        patience: int | None = None,
        monitor: str | None = None,
        flip: bool | None = None,
        crop: int | None = None,
        callbacks: Iterable[Callback] = (),
        tensorboard: str | os.PathLike[str] | None = None,
        save: bool = False,
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Train on shuffled samples or an iterable of batches, and return each epoch's record.

        `valid` is a pair (x, y), x alone where no y is needed, or batches.
        Each callback is given each record, and returns True to end the run.
        With `save`, it saves as it goes and finishes an interrupted run, as the command does.
        """
        from runtime.fitting import checked_callbacks, prepare
        from runtime.training import Interrupts, Plan, Progress, Supervisor, logs

        plan = Plan.checked(epochs=epochs, steps=steps, lr=lr, patience=patience, monitor=monitor)
        options = Options(valid_fraction=valid_fraction, flip=flip, crop=crop)
        listeners, log = checked_callbacks(callbacks), logs(tensorboard)
        with self._lock, self._store.writing() if save else nullcontext() as write:
            run, reading, lines = prepare(self._engine, Given(x, y), valid, plan, options, save)
            with log as logging, Interrupts() as interrupts:
                self._keep(reading)
                shown = Progress(run, quiet=not progress)
                for line in lines:
                    shown.say(line)
                Supervisor(run, shown, write).train(interrupts, [*logging, *listeners])
            try:
                interrupts.deliver()
            except KeyboardInterrupt as interrupt:
                # The caller's program must still stop, but must not take the run for unfinished.
                if run.is_finished:
                    interrupt.add_note("the run had finished: the same call would start another")
                raise
            return [dict(record) for record in run.history]

    def get_params(self, *, averaged: bool = False) -> dict[str, Array]:
        """Copies of the parameters and running statistics, in PyTorch's layout.

        With `averaged`, those that prediction uses: under `ema`, the moving averages.
        """
        with self._lock:
            return self._engine.parameters(averaged)

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace any of what `get_params` gives, with its averages. Optimizer state stays."""
        if not isinstance(params, Mapping):
            raise UserError(f"set_params takes a dict by name, not a {type(params).__name__}")
        checked = {
            name: self._parameter(name, value)
            for name, value in params.items()
            if not str(name).endswith(".num_batches_tracked")
        }
        with self._lock:
            self._engine.write(checked)
            self._engine.note(is_trained=self._engine.is_trained or bool(checked))

    def save(self, directory: str | os.PathLike[str] | None = None, *, force: bool = False) -> Path:
        """Save a whole artifact atomically: where it was loaded from, or in `directory`.

        Without `force` it refuses to replace what another model has saved or learned there.
        """
        with self._lock, self._store.writing(directory, force) as write:
            write(self._engine.snapshot(), False)
        return self._store.directory if directory is None else Path(directory)

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of meta.json as it was loaded."""
        return deepcopy(dict(self._store.meta))

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record of every epoch that this model has been trained for."""
        return [dict(record) for record in self._engine.records.history]

    @property
    def description(self) -> Reading:
        """The stored reading: columns, classes, vocabulary and scales."""
        return self._request.reading

    def close(self) -> None:
        """Release threads and memory now. Nothing is saved."""
        with self._lock:
            self._disable("this model has been closed")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._store.meta['name']} from {self._store.directory}>"

    def _evaluate(self, x: Any, y: Any) -> Results:
        with self._lock:
            reading = self._request.reading
            if batches := Batches.of(x, y, self._signature):
                return self._engine.evaluate(batches.for_scoring(reading), reading)
            given = Given.for_loss(x, y, self._signature)
            dataset = open_evaluation(given, self._signature, reading, Options())
            warn_of(dataset.notes, self._signature)
            return self._engine.evaluate(dataset.joined(self._signature.batch), reading)

    def _keep(self, reading: Reading) -> None:
        self._engine.adopt(reading)
        self._follow(reading)

    def _follow(self, reading: Reading) -> None:
        self._request = Request(self._signature, reading, Options(), "eval")
        self._to_train, self._to_predict = Familiar(self._request), Familiar(self._request)

    def _training_batch(self, x: Any, y: Any) -> tuple[Batch, Reading]:
        batch, reading = checked_batch(x, y, self._request, self._to_train)
        if (samples := batch.sizes["batch"]) > self._signature.batch:
            raise too_large(samples, self._signature, "use fit")
        if samples == 1:
            self._engine.settings.refuse_single_sample(batch.sizes)
        return batch, reading

    def _parameter(self, name: str, value: Any) -> Array:
        shapes = self._engine.shapes
        if name not in shapes:
            from difflib import get_close_matches

            similar = get_close_matches(str(name), shapes, 1)
            hint = f"; did you mean '{similar[0]}'?" if similar else ""
            raise UserError(f"the model has no parameter '{name}'{hint}")
        array = as_array(value, f"parameter '{name}'")
        if array.shape != shapes[name]:
            raise UserError(
                f"parameter '{name}' has shape {list(shapes[name])}, not {list(array.shape)}"
            )
        return array.astype(np.float32, copy=False)

    def _disable(self, reason: str) -> None:
        self._engine.executor = cast(Executor, _Disabled(reason))

    def _survive_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        # The thread that holds the lock does not exist here, and its step is half done.
        self._lock = RLock()
        self._release.detach()
        self._disable("another thread was using this model when the process forked: load it again")


class _Disabled:
    """Takes the place of an executor that must not run again."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise UserError(self._reason)


def _after_fork() -> None:
    for model in _models:
        model._survive_fork()


os.register_at_fork(after_in_child=_after_fork)
