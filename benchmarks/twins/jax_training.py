"""A spec's `train` section in Optax."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import logit

from benchmarks.twins.axes import batched_axis
from compiler.training.settings import Training


def mean_loss(loss: Any, output: Array, target: Array, scores: str | None = None) -> Array:
    """The output is probabilities if the network has `scores`."""
    if scores:
        output = logit(output) if scores == "sigmoid" else jnp.log(output)
    losses: Array
    match loss.name:
        case "mse":
            losses = jnp.square(output - target)
        case "l1":
            losses = jnp.abs(output - target)
        case "huber":
            losses = optax.huber_loss(output, target, delta=loss.delta)
        case "bce":
            losses = optax.sigmoid_binary_cross_entropy(output, target)
        case _:
            return _class_loss(loss, jnp.moveaxis(output, batched_axis(loss.axis), -1), target)
    return losses.mean()


def _class_loss(loss: Any, scores: Array, target: Array) -> Array:
    weights = jax.nn.one_hot(target, scores.shape[-1])
    if loss.name == "cross_entropy":
        scores = jax.nn.log_softmax(scores)
        weights = optax.smooth_labels(weights, loss.label_smoothing)
    return -(weights * scores).sum(-1).mean(where=target != loss.ignore_index)


def optimizer_for(training: Training) -> Any:
    settings: Any = training.optimizer
    lr = _learning_rate(settings.lr, training.schedule)
    stages = [optax.clip_by_global_norm(training.clip_norm)] if training.clip_norm else []
    if settings.name in ("sgd", "adam") and settings.weight_decay:
        stages.append(optax.add_decayed_weights(settings.weight_decay))
    match settings.name:
        case "sgd":
            rule = optax.sgd(lr, settings.momentum or None, settings.nesterov)
        case "adam":
            rule = optax.adam(lr, *settings.betas, settings.eps)
        case "adamw":
            decay = settings.weight_decay
            rule = optax.adamw(lr, *settings.betas, settings.eps, weight_decay=decay)
        case "rmsprop":
            rule = optax.rmsprop(lr, settings.alpha, settings.eps, eps_in_sqrt=False)
        case "adagrad":  # Optax puts its eps under the root
            rule = optax.adagrad(lr, initial_accumulator_value=0, eps=settings.eps**2)
    chain = optax.chain(*stages, rule)
    return optax.MultiSteps(chain, training.accumulate) if training.accumulate > 1 else chain


def _learning_rate(lr: float, schedule: Any) -> Any:
    if schedule is None:
        return lr
    if schedule.name == "step":
        return optax.exponential_decay(lr, schedule.every, schedule.factor, staircase=True)
    warmup = schedule.warmup
    decay = optax.cosine_decay_schedule(lr, schedule.steps - warmup, schedule.min_lr / lr)
    return optax.join_schedules([lambda t: lr * (t + 1) / max(warmup, 1), decay], [warmup])
