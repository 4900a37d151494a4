"""A training run: what happens next depends only on its state, which a snapshot holds in full."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from math import inf, isfinite
from typing import Any, TypeAlias

from runtime.artifact import Counters, Learned
from runtime.artifact.streams import Stream, Streamed, Tensors, streams_of
from runtime.data import Batch, TrainingData
from runtime.engine import Engine
from runtime.errors import NonFiniteError
from runtime.scores import VALID, Scores, as_json, is_score, merit
from runtime.scores.tally import Results, Scoring, Tally
from runtime.training.baseline import is_worse, sampled_scores
from runtime.training.keeping import Keeping
from runtime.training.plan import Extent, Plan

Record: TypeAlias = Mapping[str, Any]  # of one epoch


class CallerError(Exception):
    """A callback or an iterable of batches has failed between steps, so the run is whole."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass(slots=True)
class Position:
    """How far a run has come. It is stored in the artifact until the run ends."""

    job: Mapping[str, Any]  # all that must be the same for a later command to go on from here
    first_epoch: int  # the length of the model's history when the run began
    first_batch: int  # the model's batch count then
    batches: int  # in the whole run
    done: int = 0
    seconds: float = 0.0  # of the current epoch
    best_epoch: int = 0  # of the run; 0 is its start
    best_scores: Scores | None = None
    first_scores: Mapping[str, float] | None = None  # of a trained model, on a few samples


class Run:
    """Making one changes nothing. It takes up the engine's unfinished run if that is the same."""

    is_repeatable = True  # from a snapshot on, with the same batches

    def __init__(self, engine: Engine, plan: Plan, data: TrainingData, resumable: bool) -> None:
        train, valid = data.train, data.valid
        self.engine, self.plan = engine, plan.following(engine.settings, valid is not None)
        self.train, self.valid = engine.own_part(train), valid and engine.own_part(valid)
        self.lr = engine.settings.lr if plan.lr is None else plan.lr
        self._batch = engine.signature.batch
        self.scoring = Scoring(engine.signature, data.reading)
        self._training_scoring = Scoring(engine.signature, data.reading, is_training=True)
        self.tally = self._new_tally()  # of the current epoch

        job = self._job() if resumable else {}
        stored = engine.records.run
        self._follows_stored = bool(
            stored and stored["first_batch"] + stored["done"] == engine.counters.batches
        )
        self.is_resumed = bool(job and stored and stored["job"] == job and self._follows_stored)
        self.replaces_unfinished = bool(stored and stored["job"]) and not self.is_resumed
        self.plan.require_score(engine.signature)
        self.extent = self._extent(None if self.is_resumed else engine.counters)
        self.is_stopped = False  # by a callback
        self.epoch_batches = self.extent.epoch_batches
        # With a layer that has just been drawn, the model has nothing to lose yet.
        self._has_new_layers = bool((engine.records.data or {}).get("redrawn"))
        self._history = list(engine.records.history)
        self._best: dict[str, Stream] = {}
        self._keeping: Keeping | None = None
        if stored and self.is_resumed:
            self._go_to(stored)
        else:
            first = len(self._history), engine.counters.batches
            self.position = Position(job, *first, self.extent.batches)

    @property
    def history(self) -> list[Record]:
        """The epochs of this run that have ended."""
        return self._history[self.position.first_epoch :]

    @property
    def epochs_done(self) -> int:
        return len(self._history) - self.position.first_epoch

    @property
    def epochs(self) -> int:
        return -(-self.position.batches // self.epoch_batches)

    @property
    def is_finished(self) -> bool:
        waited = self.epochs_done - self.position.best_epoch
        is_early = self.is_stopped or waited >= (self.plan.patience or inf)
        return is_early or self.epochs_done == self.epochs

    @property
    def keeping(self) -> Keeping:
        """It starts afresh whenever the frozen weights may have been replaced."""
        if not self._keeping or self._keeping.edition != self.engine.edition:
            self._keeping = Keeping(self.engine, self.epochs - self.epochs_done > 1)
        return self._keeping

    def start(self) -> None:
        engine = self.engine
        if self.is_resumed:
            self._take_up()
            return
        if self._follows_stored:
            engine.take(_unprefixed(engine.records.best))
        engine.note(latest={}, best={})
        if self.extent.restarts_schedule:
            engine.restart_optimizer()
        if self.extent.run_length:
            engine.set_run_length(self.extent.run_length)
        # More training may only make a trained model worse, so its weights compete too.
        if engine.is_trained and self.plan.keeps_best and self.valid:
            self._judge(engine.evaluate(self.validation_batches(), self.scoring.reading))
        elif engine.is_trained and not self._has_new_layers:
            self.position.first_scores = self._sampled_scores()

    def work(self, limit: Callable[[], float]) -> Iterator[Record | None]:
        """Go on to the end, yielding wherever a snapshot may be taken: a record after each epoch.

        `limit` tells the most batches that may pass before the next yield.
        A loss that is not finite raises NonFiniteError, and leaves the engine's state spoiled.
        """
        engine, position = self.engine, self.position
        while not self.is_finished:
            tally = self.tally
            for batch in engine.pace.cut("step", self.rest_of_epoch(), limit):
                position.done += 1  # first, since the debug executor raises within a batch
                position.done += engine.learn(batch, self.lr, tally) - 1
                if not isfinite(tally.loss_sum):
                    raise NonFiniteError(f"the loss is {tally.loss_sum}")
                yield None
            validation = Tally(self.scoring, engine.ranks)
            for batch in engine.pace.cut("evaluate", self.validation_batches(), limit):
                engine.score(batch, validation)
                yield None
            yield self._end_epoch(validation)

    def rest_of_epoch(self) -> Iterator[Batch]:
        start = self.position.done - self.epochs_done * self.epoch_batches
        count = min(self.epoch_batches - start, self.position.batches - self.position.done)
        seed, epoch = self.engine.settings.seed, len(self._history)
        samples = self.keeping.dataset(self.engine.training_entry, self.train)
        return samples.joined_epoch(self._batch, seed, epoch, range(start, start + count))

    def validation_batches(self) -> Iterator[Batch]:
        if not self.valid:
            return iter(())
        return self.keeping.dataset("evaluate", self.valid).joined(self._batch)

    def place_of(self, batch: int) -> tuple[int, int]:
        """The epoch of the run, and the batch of that epoch. All three count from 1."""
        epoch, earlier = divmod(batch - 1, self.epoch_batches)
        return epoch + 1, earlier + 1

    def show_history(self) -> None:
        """To those who ask the model while the run goes on."""
        self.engine.note(history=tuple(self._history))

    def snapshot(self) -> Learned:
        """Whoever uses its parameters gets the best so far. Only `restore` reads the latest."""
        stored = {**asdict(self.position), "tally": self.tally.to_json()}
        self.engine.note(run=stored, history=tuple(self._history))
        state = self.engine.snapshot()
        if not self._best:
            return state
        live = state.weights
        latest = {
            f"latest/{name}": one for name, one in live.items() if one is not self._best[name]
        }
        return replace(state.with_weights(self._best), latest=Streamed(latest))

    def restore(self, snapshot: Learned) -> None:
        assert snapshot.run is not None
        self.engine.restore(snapshot)
        self._history, self.is_stopped = list(snapshot.history), False
        self._go_to(snapshot.run)
        self._take_up()

    def end(self) -> Learned:
        """Go back to the best weights, if any were kept, and give the state to save."""
        self._keeping = None
        self.engine.take(Streamed(self._best))
        self.engine.note(run=None, history=tuple(self._history))
        return self.engine.snapshot()

    def scores_if_worse(self) -> Mapping[str, float] | None:
        """To set beside `position.first_scores`, if the model is clearly worse than it was."""
        if self.position.first_scores is None:
            return None
        scores = self._sampled_scores()
        return scores if is_worse(self.position.first_scores, scores) else None

    def result(self) -> dict[str, float | None]:
        """The final weights' scores on the validation data, else those over the last epoch."""
        last = self._history[-1]
        prefix = VALID if self.valid else ""
        own = {key.removeprefix(prefix): one for key, one in last.items() if key.startswith(prefix)}
        scores = {name: score for name, score in own.items() if is_score(name)}
        samples = len(self.valid) if self.valid else last["samples"]
        return {**(self.position.best_scores or scores), "samples": samples}

    def _extent(self, counters: Counters | None) -> Extent:
        return self.plan.extent(self.engine.settings, counters, self.train, self.valid)

    def _job(self) -> dict[str, Any]:
        return {
            **{name: one for name, one in asdict(self.plan).items() if one or name != "monitor"},
            "epochs": None if self.plan.steps else self.plan.epochs or self.engine.settings.epochs,
            "lr": self.lr,
            "batch": self._batch,
            "accumulate": self.engine.settings.accumulate,
            "seed": self.engine.settings.seed,
            "train": self.train.fingerprint,
            "valid": self.valid.fingerprint if self.valid else None,
        }

    def _take_up(self) -> None:
        """From a model that holds its best weights, to one that trains on from its latest."""
        engine, records = self.engine, self.engine.records
        best = engine.snapshot().weights | streams_of(_unprefixed(records.best))
        self._best = best if self.position.best_scores else {}
        engine.keep(Streamed(self._best))
        engine.take(_unprefixed(records.latest))
        engine.note(latest={}, best={})

    def _go_to(self, stored: Mapping[str, Any]) -> None:
        self.position = Position(**{name: one for name, one in stored.items() if name != "tally"})
        self.tally = self._new_tally()
        self.tally.take_up(stored["tally"])

    def _new_tally(self) -> Tally:
        return Tally(self._training_scoring, self.engine.ranks)

    def _sampled_scores(self) -> dict[str, float]:
        dataset = self.valid or self.train
        return sampled_scores(self.engine, dataset, self.scoring, self.position.batches)

    def _end_epoch(self, validation: Tally) -> Record:
        trained = self.tally.finish()
        validated = validation.finish() if self.valid else None
        valid_scores = as_json(validated.scores if validated else {})
        record = {
            "epoch": len(self._history) + 1,
            "step": self.engine.counters.earlier_updates + self.engine.counters.updates,
            "samples": trained.samples,
            **as_json(trained.scores),
            **{VALID + name: score for name, score in valid_scores.items()},
            "seconds": round(self.position.seconds, 4),
        }
        self._history.append(record)
        self.tally, self.position.seconds = self._new_tally(), 0.0
        self._judge(validated or trained)
        return record

    def _judge(self, results: Results) -> None:
        """Keep the weights that gave these, unless they are to compete and others did better."""
        engine, position = self.engine, self.position
        if self.plan.keeps_best:
            scores, name = as_json(results.scores), self.plan.monitor or "loss"
            best = merit(position.best_scores, name) if position.best_scores else (-inf, -inf)
            if merit(scores, name) <= best:
                return
            position.best_epoch, position.best_scores = self.epochs_done, scores
            self._best = engine.snapshot().weights
            engine.keep(Streamed(self._best))
        if results.confusions or engine.records.confusion:
            caption = f"{'validation' if self.valid else 'training'}, epoch {len(self._history)}"
            matrices = [one.to_stored() for one in results.confusions]
            engine.note(confusion={"caption": caption, "matrices": matrices})


def _unprefixed(tensors: Tensors) -> Streamed:
    return Streamed({name.partition("/")[2]: one for name, one in streams_of(tensors).items()})
