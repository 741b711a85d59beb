"""
The algorithm's equations, shared by all learners. PyTorch runs them on a batch, and Numba compiles them for one transition.

The functions up to ``compute_losses`` are primitives, which ``learners/numba/equations.py`` overloads for one transition.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th

type Array = Any  # th.Tensor or np.ndarray
DUELING_MODES = ("mean", "max", "sum", False)
MEAN = 0  # indices into DUELING_MODES, since kernels take no strings
MAX = 1
TD_TARGETS = ("double", "target", "online")
TEMPERATURE = 0.1  # of the soft maximum, in units of the network's outputs
MIN_OFF_POLICY_GAP = 0.1  # in reward scales


def gather_action_values(q_values: Array, actions: Array) -> Array:
    """Q(s, a) for one action a row: (batch, actions), (batch,) -> (batch,)."""
    if isinstance(q_values, np.ndarray):
        return q_values[np.arange(len(actions)), actions]
    return q_values.gather(1, actions[:, None])[:, 0]


def select_greedy_actions(q_values: Array, masks: Array | None = None) -> Array:
    """The best legal action of each row, or action 0 where none is legal."""
    if masks is not None:
        where: Any = np.where if isinstance(q_values, np.ndarray) else th.where
        q_values = where(masks, q_values, -np.inf)
    return q_values.argmax(1)


def compute_soft_maximum(q_values: Array, masks: Array | None) -> Array:
    q_values = q_values if masks is None else th.where(masks, q_values, -np.inf)
    return TEMPERATURE * (q_values / TEMPERATURE).logsumexp(1)


def sum_over_actions(q_values: Array) -> Array:
    return q_values.sum(1)


def clip_to_unit_range(errors: Array) -> Array:
    return errors.clip(-1.0, 1.0)


def expand_values(outputs: Array, curvature: Array) -> Array:
    """Q = sinh(curvature * z) / curvature, for the network's outputs z. With a curvature of 0, Q = z."""
    return _apply_odd_function(th.sinh, outputs, curvature)


def compress_values(q_values: Array, curvature: Array) -> Array:
    """The inverse of ``expand_values``."""
    return _apply_odd_function(th.asinh, q_values, curvature)


def _apply_odd_function(function: Callable, values: th.Tensor, curvature: th.Tensor) -> th.Tensor:
    divisor = th.where(curvature > 0, curvature, 1.0)
    return th.where(curvature > 0, function(curvature * values) / divisor, values)


def attach_gradient(errors: Array, outputs: Array) -> Array:
    """Return ``errors`` with the gradient of ``outputs``."""
    return errors.detach() + (outputs - outputs.detach())


def compute_losses(errors: Array, weights: Array, loss_index: int) -> tuple[Array, Array]:
    """Return the weighted losses and their derivatives with respect to ``errors``. ``loss_index`` indexes ``LOSSES``."""
    return list(LOSSES.values())[loss_index](errors, weights)


def compute_advantage_baseline(advantages: Array, mode: int) -> Array:
    """c(s): the mean of A over actions, its maximum, or 0. (batch, actions) -> (batch,)."""
    if mode == MEAN:
        return sum_over_actions(advantages) / advantages.shape[-1]
    if mode == MAX:
        return gather_action_values(advantages, select_greedy_actions(advantages, None))
    return 0.0


def compute_dueling_sum(values: Array, advantages: Array, baselines: Array) -> Array:
    """Q(s, a) = V(s) + A(s, a) - c(s)"""
    return values + (advantages - baselines)


def compute_expansion_slope(q_values: Array, curvature: Array) -> Array:
    """dQ/dz of ``expand_values``."""
    return (1 + (curvature * q_values) ** 2) ** 0.5


def narrow_action_gaps(outputs: Array, max_output: Array, gain: Array, max_widening: Array) -> Array:
    """Return Q from ``outputs``, whose action gaps are ``gain`` times those of Q but at most ``max_widening`` larger."""
    return outputs + max_widening * clip_to_unit_range((1 - 1 / gain) * (max_output - outputs) / max_widening)


def compute_huber_loss(errors: Array, weights: Array) -> tuple[Array, Array]:
    derivatives = clip_to_unit_range(errors)
    return weights * derivatives * (errors - 0.5 * derivatives), weights * derivatives


def compute_squared_loss(errors: Array, weights: Array) -> tuple[Array, Array]:
    return weights * errors * errors, 2 * weights * errors


LOSSES = {"huber": compute_huber_loss, "mse": compute_squared_loss}


def compute_cql_penalty(outputs: Array, allowed: Array) -> Array:
    """The soft maximum over a branch minus that over its ``allowed`` actions. With one allowed action, it is CQL's term."""
    return compute_soft_maximum(outputs, None) - compute_soft_maximum(outputs, allowed)


class ActionValues(NamedTuple):
    """What the objective reads from the networks. With several action branches, it is their mean (Seyde et al. 2023)."""

    output_taken: Array  # z(s, a)
    q_taken: Array  # Q(s, a)
    q_greedy: Array  # max Q(s, .), over the legal actions
    q_next: Array  # Q_evaluate(s', argmax Q_select(s', .)), over the legal actions


def gather_branch_values(
    outputs: Array,
    next_scores: Array,
    next_outputs: Array,
    actions: Array,
    masks: Array | None,
    next_masks: Array | None,
    curvature: Array,
) -> ActionValues:
    """
    Read one action branch. Numba kernels pass one transition, without the batch axis.

    :param outputs: z(s, .), (batch, actions)
    :param next_scores: The scores that select the action in s', (batch, actions)
    :param next_outputs: The z(s', .) that evaluates the selected action, (batch, actions)
    :param actions: The index of the action within the branch, (batch,)
    :param masks: The legal actions in s, (batch, actions), or None if all are legal
    :param next_masks: The legal actions in s', (batch, actions), or None if all are legal
    """
    output_taken = gather_action_values(outputs, actions)
    return ActionValues(
        output_taken,
        expand_values(output_taken, curvature),
        expand_values(gather_action_values(outputs, select_greedy_actions(outputs, masks)), curvature),
        expand_values(gather_action_values(next_outputs, select_greedy_actions(next_scores, next_masks)), curvature),
    )


class TDObjective(NamedTuple):
    """Each field has shape (batch,)."""

    action_gaps: Array  # max Q(s, .) - Q(s, a), over the legal actions
    td_errors: Array  # Q(s, a) - y
    output_errors: Array  # the TD errors divided by dQ/dz
    losses: Array  # multiplied by the importance weights
    loss_derivatives: Array  # with respect to output_taken


def compute_objective(
    values: ActionValues,
    returns: Array,
    discounts: Array,
    weights: Array,
    curvature: Array,
    advantage_learning: float,
    loss_index: int,
) -> TDObjective:
    """
    Compute the TD loss of each transition. dQ/dz depends on (s, a) alone, so Q still converges to the mean of its targets.

    :param returns: The n-step returns, (batch,)
    :param discounts: The discounts of the bootstrap value, 0 for a terminal s', (batch,)
    :param weights: The importance weights, (batch,)
    :param advantage_learning: The fraction of the action gap that is subtracted from the target
    :param loss_index: The index of the loss function in ``LOSSES``
    """
    gaps = values.q_greedy - values.q_taken
    td_errors = values.q_taken - (returns + discounts * values.q_next - advantage_learning * gaps)
    output_errors = attach_gradient(td_errors / compute_expansion_slope(values.q_taken, curvature), values.output_taken)
    losses, derivatives = compute_losses(output_errors, weights, loss_index)
    return TDObjective(gaps, td_errors, output_errors, losses, derivatives)


def subtract_value_offset(returns: Array, discounts: Array, offset: Array) -> Array:
    """The returns whose action values are Q - ``offset``."""
    return returns - offset * (1 - discounts)


def compute_off_policy_gap(abs_td_error_mean: float) -> float:
    """
    Return the action gap above which an action ends an n-step return. A smaller gap biases the return little,
    and cutting at every near tie would leave one-step returns.
    """
    return max(abs_td_error_mean / 2, MIN_OFF_POLICY_GAP)


def compute_noise_decay(q_mean: float, q_square_mean: float, abs_td_error_mean: float) -> float:
    """Return a weight decay from 0 to 1 that grows with the noise in the targets, as in Bayesian ridge regression."""
    noise = abs_td_error_mean**2
    # The 1 is the reward scale. Before the first reward, Q is flat and its tiny errors are not noise.
    signal = max(q_square_mean - q_mean**2, 0) + 1
    return (noise / (noise + signal)) ** 2
