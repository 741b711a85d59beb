"""Clipping, Adam and the soft update for all parameters in one Numba call."""

import math
from functools import partial

import numpy as np
import torch as th
from numba import boolean, float64, intp, types

from sb3_dueling.jit import kernel, shared_kernel, subroutine
from sb3_dueling.learners.adam import AdamState, check_lazy_adam
from sb3_dueling.learners.base import UnsupportedPolicyError
from sb3_dueling.learners.guards import guard_optimizer
from sb3_dueling.learners.numba.lazy_columns import LazyColumns
from sb3_dueling.learners.numba.memory import AddressRegistry, round_up_to_cache_line, view_floats
from sb3_dueling.learners.threads import WorkerThread
from sb3_dueling.policies import DuelingDQNPolicy


class NumbaAdam(AdamState):
    def __init__(self, policy: DuelingDQNPolicy, gradients: dict[th.Tensor, th.Tensor]) -> None:
        super().__init__(policy)
        check_lazy_adam(policy)
        targets = list(policy.q_net_target.parameters())
        if not all(parameter.requires_grad and parameter in gradients for parameter in self.parameters):
            raise UnsupportedPolicyError("some parameters are frozen or unused")
        if len(targets) != len(self.parameters):
            raise UnsupportedPolicyError("q_net and q_net_target have different numbers of parameters")
        self.gradients = [gradients[parameter] for parameter in self.parameters]
        self._get_address = AddressRegistry()
        lookups = {layer.weight: layer for layer in policy.q_net.lookups}
        self.lazy_columns: dict[th.Tensor, LazyColumns] = {}
        rows = []
        for *tensors, step in zip(
            self.parameters, targets, self.gradients, self.exp_avgs, self.exp_avg_sqs, self.steps, strict=True
        ):
            parameter, target, gradient = tensors[:3]
            if parameter in lookups:
                self.lazy_columns[parameter] = LazyColumns(lookups[parameter], target, gradient, self.optimizer)
                tensors = [tensor.T for tensor in tensors]
            rows.append(
                [
                    parameter.numel(),
                    *(self._get_address(tensor, *tensors[0].shape) for tensor in tensors),
                    self._get_address(step),
                ]
            )
        self.table = np.array(rows, dtype=np.intp)
        self.table_halves = _split_table(self.table)
        self._is_lazy = np.array([parameter in lookups for parameter in self.parameters])
        self._optimizer_guard = guard_optimizer(self.optimizer)  # LazyColumns has added entries to the state

    def step(self, max_grad_norm: float, tau: float, unused_parameters: list[th.Tensor], worker: WorkerThread | None) -> float:
        """
        Return the gradient norm. If it is not finite, the parameters and the optimizer state are unchanged.

        :param worker: The thread that updates half of the parameters, if any. It must be None with lookups.
        """
        self.attach_gradients()
        table = self._build_active_table() if self.lazy_columns else self.table
        unused_table = None
        if unused_parameters:  # as in torch, a parameter without a gradient keeps its value and its moments
            is_unused = np.isin(table[:, _PARAMETER], [parameter.data_ptr() for parameter in unused_parameters])
            unused_table = table[is_unused]
            table = table[~is_unused]
        norm = math.sqrt(compute_squared_norm(table, 0))
        if not math.isfinite(norm):
            return norm
        increment_steps(table)
        arguments = norm, max_grad_norm, tau, float(self.group["lr"]), self.get_hyperparameters()
        if worker:
            worker.run_in_parallel(*(partial(apply_adam_step, half, *arguments) for half in self.table_halves))
        else:
            apply_adam_step(table, *arguments)
        if unused_table is not None and tau:
            _update_target(unused_table, float(tau))
        return norm

    def attach_gradients(self) -> None:
        """Callbacks may read each parameter's ``grad``."""
        if self.parameters[0].grad is not self.gradients[0]:
            for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
                parameter.grad = gradient

    def _build_active_table(self) -> np.ndarray:
        """Return the table with each lookup weight's row replaced by one row per active column."""
        tables = [self.table[~self._is_lazy]]
        for row, columns in zip(self.table[self._is_lazy], self.lazy_columns.values(), strict=True):
            tables.append(_split_row_by_column(row, columns.active_columns, columns.layer.out_features))
        return np.concatenate(tables)

    def update_target(self, tau: float) -> None:
        for columns in self.lazy_columns.values():
            columns.apply_deferred_decay()
        _update_target(self.table, float(tau))


_SIZE, _PARAMETER, _TARGET, _GRADIENT, _EXP_AVG, _EXP_AVG_SQ, _STEP = range(7)


def _split_table(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables of the first and of the second half of each parameter."""
    first_half = table.copy()
    second_half = table.copy()
    first_half[:, _SIZE] = [min(round_up_to_cache_line(size // 2), size) for size in table[:, _SIZE]]
    second_half[:, _SIZE] -= first_half[:, _SIZE]
    second_half[:, _PARAMETER:_STEP] += 4 * first_half[:, [_SIZE]]
    return first_half, second_half


@kernel
def _split_row_by_column(row: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    table = np.empty((len(columns), len(row)), np.intp)
    for index, column in enumerate(columns):
        table[index, _SIZE] = width
        table[index, _STEP] = row[_STEP]
        for field in range(_PARAMETER, _STEP):
            table[index, field] = row[field] + 4 * width * column
    return table


@subroutine
def _interpolate_target(target: np.float32, parameter: np.float32, tau: np.float32) -> np.float32:
    return parameter if tau == 1 else target + tau * (parameter - target)


@shared_kernel(intp[:, ::1], intp)
def compute_squared_norm(table: np.ndarray, addend_offset: int) -> float:
    """Return the gradients' squared norm, after adding those at ``addend_offset`` bytes from them unless it is 0."""
    squared_norm = 0.0
    for row in table:
        gradients = view_floats(row[_GRADIENT], row[_SIZE])
        addends = view_floats(row[_GRADIENT] + addend_offset, row[_SIZE] if addend_offset else 0)
        for index in range(len(addends)):
            gradients[index] += addends[index]
        sum_of_squares = np.float32(0)
        for index in range(len(gradients)):
            sum_of_squares += gradients[index] * gradients[index]
        squared_norm += np.float64(sum_of_squares)
    return squared_norm


@shared_kernel(intp[:, ::1])
def increment_steps(table: np.ndarray) -> None:
    for index in range(len(table)):
        if index == 0 or table[index, _STEP] != table[index - 1, _STEP]:  # the columns of a lookup share one counter
            view_floats(table[index, _STEP], 1)[0] += 1


@shared_kernel(intp[:, ::1], *[float64] * 4, types.Tuple([float64] * 4 + [boolean]))
def apply_adam_step(
    table: np.ndarray, norm: float, max_norm: float, tau: float, learning_rate: float, hyperparameters: tuple
) -> None:
    beta1, beta2, eps, weight_decay, decoupled = hyperparameters
    clip_coefficient = np.float32(min(max_norm / (norm + 1e-6), 1.0))
    decay_factor = np.float32(1 - learning_rate * weight_decay if decoupled else 1.0)
    l2_coefficient = np.float32(0.0 if decoupled else weight_decay)
    last_step = np.float32(0)
    step_size = np.float32(0)
    bias_correction = np.float32(0)
    for row in table:
        size = row[_SIZE]
        parameters = view_floats(row[_PARAMETER], size)
        gradients = view_floats(row[_GRADIENT], size)
        exp_avg = view_floats(row[_EXP_AVG], size)
        exp_avg_sq = view_floats(row[_EXP_AVG_SQ], size)
        step = view_floats(row[_STEP], 1)[0]
        if step != last_step:
            last_step = step
            step_size = np.float32(learning_rate / (1 - beta1**step))
            bias_correction = np.float32(1 / math.sqrt(1 - beta2**step))
        targets = view_floats(row[_TARGET], size)
        if clip_coefficient < 1:
            for index in range(size):
                gradients[index] *= clip_coefficient
        for index in range(size):
            gradient = gradients[index] + parameters[index] * l2_coefficient
            first_moment = exp_avg[index] + np.float32(1 - beta1) * (gradient - exp_avg[index])
            second_moment = np.float32(beta2) * exp_avg_sq[index] + np.float32(1 - beta2) * gradient * gradient
            # A dead unit's moments decay into denormal numbers, which are slow on some processors.
            exp_avg[index] = first_moment if abs(first_moment) > np.float32(1e-30) else np.float32(0)
            exp_avg_sq[index] = second_moment if second_moment > np.float32(1e-36) else np.float32(0)
            parameter = parameters[index] * decay_factor - step_size * first_moment / (
                np.sqrt(second_moment) * bias_correction + np.float32(eps)
            )
            parameters[index] = parameter
            if tau:
                targets[index] = _interpolate_target(targets[index], parameter, np.float32(tau))


@kernel
def _update_target(table: np.ndarray, tau: float) -> None:
    tau_float32 = np.float32(tau)
    for row in table:
        parameters = view_floats(row[_PARAMETER], row[_SIZE])
        targets = view_floats(row[_TARGET], row[_SIZE])
        for index in range(len(targets)):
            targets[index] = _interpolate_target(targets[index], parameters[index], tau_float32)
