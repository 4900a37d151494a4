"""What a run shows on standard error: a line for each epoch, and on a terminal a bar."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from typing import Self

from tqdm import tqdm

from runtime.scores import VALID, as_json, format_scores, four_digits, kind_of
from runtime.training.plan import UNCOUNTED
from runtime.training.run import Record, Run

_SECONDS_BETWEEN_REFRESHES = 0.1
_FEW_TO_VALIDATE_ON = 20
_KINDS_IN_LINE = ("loss", "accuracy", "iou", "rmse")  # beside the monitored score
# Of a moving average, the part that is the weights which it started from.
_NOTICEABLE_SHARE, _FORGOTTEN_SHARE = 0.05, 0.001


class Progress:
    def __init__(self, run: Run, quiet: bool = False) -> None:
        self._run, self._quiet = run, quiet
        self._said: set[str] = set()
        self.due = 0.0  # when to refresh the bar next
        self.is_unheard = False  # its reader has gone, as `head` does

    def __enter__(self) -> Self:
        run, position = self._run, self._run.position
        if run.is_resumed and position.done == position.batches:  # only its scoring is left
            self.say(f"resuming after the last of {position.batches} batches")
        elif run.is_resumed:
            self.say(f"resuming at batch {position.done + 1} of {position.batches}")
        elif run.replaces_unfinished:
            self.say("the unfinished run had other data or settings: starting a new one from there")
        self._say_schedule()
        if run.plan.following(run.engine.settings).keeps_best and not run.valid:
            self.say("note: with no validation data, the spec's early stopping does not apply")
        if run.valid and (count := len(run.valid)) < _FEW_TO_VALIDATE_ON:
            samples = f"{count} sample{'s' * (count > 1)}"
            self.say(f"note: the validation scores are rough, since they rest on only {samples}")
        if run.extent.skips_last_sample:
            self.say("each epoch leaves out one sample at random: batch_norm needs two in a batch")
        self._bar = tqdm(
            initial=position.done,
            total=position.batches if position.batches < UNCOUNTED else None,
            unit=" batches",
            leave=False,
            dynamic_ncols=True,
            mininterval=0,
            miniters=1,
            disable=self._quiet or None,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def refresh(self, now: float) -> None:
        self.due = now + _SECONDS_BETWEEN_REFRESHES
        position = self._run.position
        self._bar.set_description_str(self._epoch(self._run.epochs_done + 1), refresh=False)
        self._bar.set_postfix_str(f"loss {four_digits(self._run.tally.loss)}", refresh=False)
        self._bar.update(position.done - self._bar.n)

    def epoch_ended(self, record: Record) -> None:
        epoch = self._epoch(self._run.epochs_done)
        kinds = (*_KINDS_IN_LINE, kind_of(self._run.plan.monitor or "loss"))
        shown = {
            key: one for key, one in record.items() if kind_of(key.removeprefix(VALID)) in kinds
        }
        self.say(f"{epoch}  {format_scores(shown)}  {record['seconds']:.2f} s")
        for line in self._run.keeping.news():
            if line not in self._said:
                self._said.add(line)
                self.say(line)

    def ended(self, worse: Mapping[str, float] | None, can_revert: bool) -> None:
        run, position = self._run, self._run.position
        if run.is_stopped:
            self.say("a callback has stopped the run")
        elif run.plan.steps and position.done < position.batches and run.epochs_done == run.epochs:
            self.say(f"the batches ran out after {position.done:,} of {position.batches:,}")
        if position.best_scores:
            early = "stopped early; " if run.epochs_done < run.epochs else ""
            epoch = position.first_epoch + position.best_epoch
            reason = f", for its valid {run.plan.monitor}" if run.plan.monitor else ""
            self.say(f"{early}kept the weights of epoch {epoch}{reason}")
        self._warn_of_young_average()
        if worse and position.first_scores:
            before, after = (format_scores(as_json(one)) for one in (position.first_scores, worse))
            kind = "validation" if run.valid else "training"
            self.say(
                f"warning: the model got worse. On {worse['samples']} {kind} samples:\n"
                f"  before this run  {before}\n  after it         {after}"
            )
            if can_revert:
                directory = shlex.quote(os.path.relpath(run.engine.directory))
                self.say(f"help: `tvmnet revert {directory}` undoes this run")

    def say(self, line: str) -> None:
        if self._quiet:
            return
        try:
            tqdm.write(line, file=sys.stderr)
        except OSError:
            self.is_unheard = True

    def _warn_of_young_average(self) -> None:
        engine = self._run.engine
        decay, later = engine.settings.ema, engine.counters.updates - 1
        if not decay or later < 1 or (share := decay**later) <= _NOTICEABLE_SHARE:
            return
        # Two digits of its distance from 1.
        rest = float(f"{1 - _FORGOTTEN_SHARE ** (1 / later):.2g}")
        scored = "" if self._run.valid else " The scores here are the trained parameters' own."
        self.say(
            f"warning: {later + 1:,} updates are too few for ema = {decay:g}: the first one's "
            f"weights are still {share:.0%} of the average that predictions use.{scored}\n"
            f"help: train for longer, or set ema = {1 - rest:.10g}"
        )

    def _say_schedule(self) -> None:
        run, end = self._run, self._run.engine.settings.schedule_end
        if length := run.extent.run_length:
            again = ": it and the optimizer start again" * run.extent.restarts_schedule
            self.say(f"the schedule spans this run's {length:,} updates{again}")
            if (warmup := run.engine.settings.warmup) > length:
                self.say(f"warning: the run ends before its warm-up of {warmup:,.0f} updates does")
        elif run.extent.restarts_schedule:
            self.say(
                f"the schedule had ended, after {end.updates:,} updates: "
                "it and the optimizer start again"
            )
        if run.extent.dropped:
            asked = run.position.batches + run.extent.dropped
            whole = f" of {asked:,}" if asked < UNCOUNTED else " if there are as many"
            self.say(
                f"the schedule's learning rate reaches 0 after {end.updates:,} updates, so this "
                f"run stops there, at batch {run.position.batches:,}{whole}\n"
                "help: to train for longer, lengthen the spec's `schedule`"
            )
        if run.lr == 0:
            self.say("warning: the learning rate is 0, so only running statistics will change")

    def _epoch(self, of_run: int) -> str:
        first = self._run.position.first_epoch
        is_open = self._run.plan.steps and self._run.epoch_batches == UNCOUNTED
        return f"epoch {first + of_run}" + ("" if is_open else f"/{first + self._run.epochs}")
