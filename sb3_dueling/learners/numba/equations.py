"""Importing this module lets kernels call ``td.py`` on one transition, with a row of Q-values or a scalar as the argument."""

import math
from collections.abc import Callable

import numpy as np
from numba.extending import overload

from sb3_dueling import quantiles, td
from sb3_dueling.jit import FASTMATH_OPTIONS, subroutine


def _register_overload(function: Callable) -> Callable:
    def register(implementation: Callable) -> Callable:
        overload(function, FASTMATH_OPTIONS, strict=False)(lambda *_: implementation)
        return implementation

    return register


@_register_overload(td.gather_action_values)
def _gather_action_value(q_values: np.ndarray, action: int) -> float:
    return q_values[action]


@_register_overload(td.select_greedy_actions)
def _select_greedy_action(q_values: np.ndarray, mask: np.ndarray | None) -> int:
    best_action = 0
    max_value = -np.inf
    for action in range(len(q_values)):
        if (mask is None or mask[action]) and not q_values[action] <= max_value:
            if np.isnan(q_values[action]):
                return action  # as argmax does, so that divergence is detected
            best_action = action
            max_value = q_values[action]
    return best_action


@_register_overload(td.compute_soft_maximum)
def _compute_soft_maximum(q_values: np.ndarray, mask: np.ndarray | None) -> float:
    max_value = q_values[td.select_greedy_actions(q_values, mask)]
    total = 0.0
    for action in range(len(q_values)):
        if mask is None or mask[action]:
            total += np.exp((q_values[action] - max_value) / td.TEMPERATURE)
    return max_value + td.TEMPERATURE * np.log(total)


@_register_overload(td.sum_over_actions)
def _sum_over_actions(q_values: np.ndarray) -> float:
    total = 0.0
    for action in range(len(q_values)):
        total += q_values[action]
    return total


@_register_overload(td.clip_to_unit_range)
def _clip_to_unit_range(error: float) -> float:
    return -1.0 if error < -1 else 1.0 if error > 1 else error


@_register_overload(td.expand_values)
def _expand_value(output: float, curvature: float) -> float:
    return math.sinh(curvature * output) / curvature if curvature else float(output)


@_register_overload(td.attach_gradient)
def _attach_gradient(error: float, output: float) -> np.float32:
    return np.float32(error)


def _build_loss_dispatcher(first_loss: Callable, *other_losses: Callable) -> Callable:
    """A chain of ``if`` over the losses, as a kernel cannot index a list of functions."""
    if not other_losses:
        return lambda errors, weights, loss_index: first_loss(errors, weights)
    dispatch_others = subroutine(_build_loss_dispatcher(*other_losses))
    return lambda errors, weights, loss_index: (
        first_loss(errors, weights) if loss_index == 0 else dispatch_others(errors, weights, loss_index - 1)
    )


_register_overload(td.compute_losses)(_build_loss_dispatcher(*td.LOSSES.values()))
_EQUATIONS = (
    td.compute_advantage_baseline,
    td.compute_dueling_sum,
    td.compute_expansion_slope,
    td.gather_branch_values,
    td.subtract_value_offset,
    td.narrow_action_gaps,
    td.compute_cql_penalty,
    td.compute_objective,
    td.compute_off_policy_gap,
    td.compute_noise_decay,
    quantiles.compute_pair_losses,
)
for equation in (*_EQUATIONS, *td.LOSSES.values()):
    subroutine(equation)
