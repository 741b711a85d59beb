"""
The loss of a quantile head (Dabney et al. 2018).

The mean of finitely many quantiles misses rare rewards, and the Huber term biases it further. So the mean is trained by the
scalar TD loss, like any Q-value, and this loss trains only the deviations of the quantiles from their mean.
"""

from collections.abc import Sequence

import torch as th

from sb3_dueling import td

HUBER_THRESHOLD = 0.1  # in reward scales. Errors below it are regressed to expectiles instead of quantiles.


def gather_actions(values: th.Tensor, actions: th.Tensor, branch_offsets: Sequence[int]) -> th.Tensor:
    """
    Return the quantiles of ``actions``, averaged over the branches: (batch, quantiles).

    :param values: (batch, quantiles, outputs)
    :param actions: (batch,) or (batch, branches), counted from 0 within each branch
    :param branch_offsets: The index of each branch's first output, followed by the number of outputs
    """
    branch_actions = actions.reshape(len(values), 1, -1).expand(-1, values.shape[1], -1)
    indices = th.stack([branch_actions[..., branch] + start for branch, start in enumerate(branch_offsets[:-1])], dim=2)
    return values.gather(2, indices).mean(2)


def compute_pair_losses(errors: th.Tensor, levels: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the losses of the errors of quantiles at ``levels``, and their derivatives. Numba kernels pass scalars."""
    losses, derivatives = td.compute_huber_loss(errors * (1 / HUBER_THRESHOLD), abs(levels - (errors > 0) * 1.0))
    return HUBER_THRESHOLD * losses, derivatives


def compute_quantile_huber_loss(predictions: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Average the loss over all pairs of a predicted quantile and a target sample: (batch, quantiles) each -> (batch,)."""
    n_quantiles = predictions.shape[1]
    levels = (th.arange(n_quantiles, device=predictions.device)[:, None] + 0.5) / n_quantiles
    return compute_pair_losses(predictions[:, :, None] - targets[:, None, :], levels)[0].mean((1, 2))


def compute_td_loss(
    deviations: th.Tensor, next_deviations: th.Tensor, discounts: th.Tensor, td_errors: th.Tensor
) -> th.Tensor:
    """
    Regress Q(s, a) + ``deviations`` on y + ``discounts`` * ``next_deviations``, with Q(s, a) and the TD target y constant.

    :param deviations: The quantiles of (s, a) minus their mean, (batch, quantiles)
    :param next_deviations: The same for the next observation and its selected action
    :param td_errors: Q(s, a) - y, (batch,)
    """
    targets = discounts[:, None] * next_deviations - td_errors[:, None]
    return compute_quantile_huber_loss(deviations, targets.detach())
