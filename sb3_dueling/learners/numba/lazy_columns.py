"""
Adam, the soft update and the decay for a ``Lookup``, at a cost that does not grow with its columns.

A column is active, and is updated at every step, from its last gradient until its momentum is negligible. After that its
updates are geometric decays, so they are deferred and applied in closed form when a batch next reads the column.
"""

import math

import numpy as np
import torch as th

from sb3_dueling.batch import HostBatch
from sb3_dueling.jit import kernel
from sb3_dueling.networks import Lookup
from sb3_dueling.spaces import get_part
from sb3_dueling.type_aliases import Observations

MOMENTUM_THRESHOLD = 1e-3  # the fraction of its momentum at which a column becomes inactive
# Keys of the optimizer state. Saved files contain these strings.
ACTIVE_UNTIL_KEY = "awake_until"
APPLIED_DECAY_KEY = "noise_decay_taken"


class LazyColumns:
    """The per-column counters are stored in the optimizer state, so they are saved with it."""

    def __init__(self, layer: Lookup, target: th.Tensor, gradient: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        self._group = optimizer.param_groups[0]
        state = optimizer.state[layer.weight]
        self.layer = layer
        self._step = state["step"].numpy()
        tensors = layer.weight, target, state["exp_avg"], state["exp_avg_sq"], gradient
        self._weights, self._targets, self._exp_avg, self._exp_avg_sq, self._gradients = (
            tensor.detach().numpy().T for tensor in tensors
        )
        # For each column, the last step that is scheduled or applied, and the cumulative decay that is applied.
        self._active_until = state.setdefault(ACTIVE_UNTIL_KEY, th.full((layer.in_features,), float(self._step))).numpy()
        self._applied_decays = state.setdefault(APPLIED_DECAY_KEY, th.zeros(layer.in_features)).numpy()
        self._total_decay = self._applied_decays.max()
        self._continuous_columns, self._starts, self._sizes = layer.get_input_layout()
        self.active_columns = np.flatnonzero(self._active_until > self._step)

    def prepare(self, batch: HostBatch, tau: float) -> None:
        """Apply the deferred updates to the columns that ``batch`` reads, and activate those that it trains."""
        trained_columns = self._find_columns(batch.observations)
        read_columns = np.concatenate([trained_columns, self._find_columns(batch.next_observations)])
        step = float(self._step)
        beta1, beta2 = map(float, self._group["betas"])
        arrays = self._weights, self._targets, self._exp_avg, self._exp_avg_sq, self._active_until, self._applied_decays
        _apply_deferred_updates(arrays, read_columns, step, float(self._total_decay), beta1, beta2, float(tau))
        self._active_until[trained_columns] = (
            step + 1 + math.ceil(math.log(MOMENTUM_THRESHOLD, max(beta1, MOMENTUM_THRESHOLD)))
        )
        # Sorted, so that a resumed run sums the gradient norm in the same order as an uninterrupted one.
        active_columns = np.sort(
            np.concatenate([self.active_columns[self._active_until[self.active_columns] > step], trained_columns])
        )
        self.active_columns = active_columns[np.diff(active_columns, prepend=-1) > 0]
        self._gradients[self.active_columns] = 0

    def apply_decay(self, amount: float) -> None:
        """Multiply the weights by exp(-amount)."""
        self._total_decay += np.float32(amount)
        self._applied_decays[self.active_columns] = self._total_decay
        _scale_columns(self._weights, self.active_columns, np.float32(math.exp(-amount)))

    def apply_deferred_decay(self) -> None:
        """Update all columns, before they are copied to the target network."""
        self._weights *= np.exp(self._applied_decays - self._total_decay)[:, None]
        self._applied_decays.fill(self._total_decay)

    def _find_columns(self, observations: Observations) -> np.ndarray:
        parts = [get_part(observations, key) for key in self.layer.keys]
        categories = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1).astype(np.int64)
        # The forward pass rejects a category outside its space.
        return np.concatenate(
            [(np.minimum(np.maximum(categories, 0), self._sizes - 1) + self._starts).ravel(), self._continuous_columns]
        )


@kernel
def _apply_deferred_updates(
    arrays: tuple, columns: np.ndarray, step: float, total_decay: float, beta1: float, beta2: float, tau: float
) -> None:
    weights, targets, exp_avg, exp_avg_sq, active_until, applied_decays = arrays
    for column in columns:
        n_deferred_steps = max(step - active_until[column], 0.0)
        if n_deferred_steps or applied_decays[column] < total_decay:
            decay_factor = np.float32(math.exp(applied_decays[column] - total_decay))
            target_retention = np.float32((1 - tau) ** n_deferred_steps)
            exp_avg_factor = np.float32(beta1**n_deferred_steps)
            exp_avg_sq_factor = np.float32(beta2**n_deferred_steps)
            for unit in range(weights.shape[1]):
                weights[column, unit] *= decay_factor
                targets[column, unit] += (np.float32(1) - target_retention) * (weights[column, unit] - targets[column, unit])
                exp_avg[column, unit] *= exp_avg_factor
                exp_avg_sq[column, unit] *= exp_avg_sq_factor
            active_until[column] = max(active_until[column], step)
            applied_decays[column] = total_decay


@kernel
def _scale_columns(weights: np.ndarray, columns: np.ndarray, factor: np.float32) -> None:
    for column in columns:
        for unit in range(weights.shape[1]):
            weights[column, unit] *= factor
