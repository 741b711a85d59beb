"""``quantiles.compute_td_loss`` and its gradient, for the workspaces of one batch."""

from typing import Any

import numpy as np

from sb3_dueling import quantiles
from sb3_dueling.jit import subroutine


@subroutine
def add_deviations(
    layers: np.ndarray, workspace: np.ndarray, output: int, item: int, weight: float, deviations: np.ndarray
) -> None:
    """
    Add ``weight`` times the quantiles of one output minus their mean.

    :param layers: The ``QUANTILE_MEAN`` layer of each stream. The value stream's only output belongs to every action.
    """
    for layer in layers:
        unit = min(output, layer.n_outputs - 1)
        mean = workspace[layer.output_start + unit, item]
        for index in range(len(deviations)):
            deviations[index] += weight * (workspace[layer.input_start + index * layer.n_outputs + unit, item] - mean)


@subroutine
def add_deviation_gradient(
    layers: np.ndarray, gradients: np.ndarray, output: int, item: int, weight: float, derivatives: np.ndarray
) -> None:
    """The backward pass of ``add_deviations``, for ``derivatives`` with a mean of 0."""
    for layer in layers:
        unit = min(output, layer.n_outputs - 1)
        for index in range(len(derivatives)):
            gradients[layer.input_start + index * layer.n_outputs + unit, item] += weight * derivatives[index]


@subroutine
def compute_loss_and_derivatives(
    deviations: np.ndarray, next_deviations: np.ndarray, slope: float, discount: float, td_error: float
) -> float:
    """Return the loss of the deviations over ``slope``, and overwrite ``deviations`` with its centered derivatives."""
    n_quantiles = len(deviations)
    pair_weight = 1 / (n_quantiles * n_quantiles)
    loss: Any = 0.0
    derivative_sum = 0.0
    for index in range(n_quantiles):
        level: Any = (index + 0.5) / n_quantiles
        prediction = deviations[index] / slope + td_error
        derivative: Any = 0.0
        for sample in range(n_quantiles):
            error: Any = prediction - discount / slope * next_deviations[sample]
            pair_loss, pair_derivative = quantiles.compute_pair_losses(error, level)
            loss += pair_loss
            derivative += pair_derivative
        deviations[index] = derivative * pair_weight
        derivative_sum += deviations[index]
    for index in range(n_quantiles):
        deviations[index] -= derivative_sum / n_quantiles
    return loss * pair_weight
