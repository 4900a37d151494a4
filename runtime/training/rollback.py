"""Finds the step at which a run turned non-finite, and the last good weights before it.

The optimizer is fused into the step, so a bad step has overwritten the weights by the time it is
noticed, and checking every tensor at every step would cost more than the step. But a run is
deterministic and a NaN stays, so a bisection from the last sound snapshot finds the place.
"""

from __future__ import annotations

from runtime.artifact import Learned
from runtime.artifact.streams import Streamed
from runtime.errors import NonFiniteError
from runtime.store import Save
from runtime.training.baseline import sampled_scores
from runtime.training.run import Run

# Weights can be finite and still ruined. They are if they multiply a batch's loss by this much.
_RUINED = 100.0


def require_finite(snapshot: Learned) -> None:
    if name := snapshot.first_non_finite():
        raise NonFiniteError(f"'{name}' holds a NaN or an infinity")


def sound_snapshot(run: Run, save: Save | None = None) -> Learned:
    """One to come back to. It lies on disk: in the artifact if it is saved, else set aside."""
    snapshot = run.snapshot()
    require_finite(snapshot)
    if save:
        save(snapshot, run.is_resumed)
    run.engine.keep(Streamed(snapshot.streams))
    return snapshot


def roll_back(run: Run, sound: Learned, fault: NonFiniteError) -> str:
    """Return `run` to its last good state, no earlier than `sound`, and say what happened."""
    bad, good = run.position.done, sound
    run.restore(good)
    while run.is_repeatable and bad - run.position.done > 1:
        try:
            _replay(run, until=(run.position.done + bad) // 2)
            good = sound_snapshot(run)
        except NonFiniteError as earlier:
            bad, fault = run.position.done, earlier
            run.restore(good)
    if good is not sound:
        run.restore(sound if _is_ruined(run, sound, good) else good)

    accumulate = run.engine.settings.accumulate
    epoch, batch = run.place_of(bad)
    if run.position.best_scores:
        kept = f"the best weights, of epoch {run.position.first_epoch + run.position.best_epoch}"
    elif run.position.done:
        kept = f"the last good weights, from after step {run.position.done // accumulate}"
    else:
        kept = "the weights that the run began with"
    return (
        f"training turned non-finite at step {-(-bad // accumulate)} "
        f"(epoch {run.position.first_epoch + epoch}, batch {batch}): {fault}. "
        f"Kept {kept}. Check the data's scale, or try a lower learning rate or clip_norm"
    )


def _replay(run: Run, until: int) -> None:
    for _ in run.work(lambda: until - run.position.done):
        if run.position.done == until:
            return


def _is_ruined(run: Run, before: Learned, after: Learned) -> bool:
    return not _first_loss(run, after) <= _RUINED * max(abs(_first_loss(run, before)), 1.0)


def _first_loss(run: Run, snapshot: Learned) -> float:
    run.restore(snapshot)
    return sampled_scores(run.engine, run.train, run.scoring, run_batches=1)["loss"]
