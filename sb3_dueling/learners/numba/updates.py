"""``Learner.run_updates`` in one Numba call on each thread, for observations that need no preprocessing in Python."""

import math
from typing import NamedTuple

import numpy as np

from sb3_dueling import td
from sb3_dueling.jit import kernel, subroutine
from sb3_dueling.learners.base import MIN_DECAY
from sb3_dueling.learners.numba.adam import apply_adam_step, compute_squared_norm, increment_steps
from sb3_dueling.learners.numba.backprop import EVALUATION, SELECTION, TRAINING, BackpropPlan, BatchMeans, compute_gradients
from sb3_dueling.learners.numba.channel import STOP, cancel_job, finish_job, receive_job, send_job, wait_for_result
from sb3_dueling.learners.numba.extractors import FeaturePart, gather_features
from sb3_dueling.learners.numba.vec_normalize import Normalization, normalize_returns
from sb3_dueling.replay.n_step import DISCOUNTS, RETURNS, WINDOW_REWARDS, compute_n_step_returns
from sb3_dueling.replay.protocol import ReplayArrays
from sb3_dueling.replay.sampler import sample_stratified, update_priorities

GRADIENT_JOB, NORM_JOB, ADAM_JOB = range(STOP + 1, STOP + 4)
TD_ERRORS, ACTION_GAPS, WEIGHTS = range(3)  # the rows of ``UpdateInputs.batch_values``
Q_MEAN, Q_SQUARE_MEAN, ERROR_MEAN, LOSS, SQUARED_NORM = range(5)  # the columns of ``UpdateInputs.shard_sums``


class UpdateInputs(NamedTuple):
    """What both threads read."""

    replay: ReplayArrays
    normalization: Normalization
    adam_arguments: tuple
    indices: np.ndarray  # output array for the transitions of a batch
    parts: tuple[FeaturePart, ...]
    action_starts: np.ndarray
    action_strides: np.ndarray
    batch_values: np.ndarray  # (3, batch)
    shard_sums: np.ndarray  # (2, 5), of which one thread leaves the second row at 0


class Shard(NamedTuple):
    """The part of each update that one thread computes."""

    thread_index: int
    start: int  # in the batch
    stop: int
    plan: BackpropPlan
    adam_table: np.ndarray
    gradient_offset: int  # in bytes, from the first thread's gradients to those of the second; 0 with one thread


class UpdateSums(NamedTuple):
    """Sums over the updates that succeeded, of the batch means in a ``StepResult``."""

    n_updates: int
    loss_sum: float
    q_sum: float
    td_error_sum: float
    decay: float
    max_priority: float
    last_loss: float  # with the next field, it is not finite if the last update failed
    last_gradient_norm: float


@kernel
def run_updates(
    inputs: UpdateInputs,
    shards: tuple[Shard, Shard],
    decay_rate: float,
    pending_decay: float,
    uniforms: np.ndarray,
    channel: np.ndarray,
) -> tuple:
    """
    Run an update for each row of ``uniforms``, and return the fields of ``UpdateSums``.
    It returns early if an update diverges, or if the caller has to apply the weight decay.

    :param shards: This thread's, and the worker's, which is read only with a ``channel``
    :param decay_rate: The factor on ``td.compute_noise_decay``
    :param uniforms: The random numbers of the batches, (updates, batch)
    :param channel: To a thread in ``serve_updates``, or ``NO_CHANNEL``
    """
    shard, worker_shard = shards
    replay = inputs.replay
    indices = inputs.indices
    values = inputs.batch_values
    sums = inputs.shard_sums
    n_outputs = shard.plan.branch_offsets[-1]
    if replay.actions.shape[1] != len(inputs.action_starts) or (len(replay.masks) and replay.masks.shape[1] != n_outputs):
        raise ValueError("The action space of the replay buffer differs from that of the model.")
    n_updates = 0
    loss_sum = q_sum = td_error_sum = decay = max_priority = loss = gradient_norm = 0.0
    # Negated, so that a NaN decay does not make the caller loop forever.
    while n_updates < len(uniforms) and not pending_decay + decay > MIN_DECAY:
        sample_stratified(replay.sum_tree, uniforms[n_updates], replay.beta, indices, values[WEIGHTS])
        has_succeeded = True
        for job in range(GRADIENT_JOB, ADAM_JOB + 1):
            if job == ADAM_JOB:
                loss = _sum_shards(sums, LOSS)
                gradient_norm = math.sqrt(_sum_shards(sums, SQUARED_NORM))
                has_succeeded = loss + gradient_norm < math.inf
                if not has_succeeded:
                    break
                increment_steps(shard.adam_table)
            if len(channel):
                send_job(channel, job)
            _run_job(job, inputs, shard)
            if len(channel) and cancel_job(channel):  # the worker thread has not been scheduled yet
                _run_job(job, inputs, worker_shard)
            elif len(channel) and not wait_for_result(channel):
                has_succeeded = False
                break
        if not has_succeeded:
            break

        q_mean = _sum_shards(sums, Q_MEAN)
        error_mean = _sum_shards(sums, ERROR_MEAN)
        n_updates += 1
        loss_sum += loss
        q_sum += q_mean
        td_error_sum += error_mean
        decay += decay_rate * td.compute_noise_decay(q_mean, _sum_shards(sums, Q_SQUARE_MEAN), error_mean)
        priority = update_priorities(
            replay.sum_tree, indices, values[TD_ERRORS], replay.alpha, replay.eps, len(replay.actions)
        )
        max_priority = max(max_priority, priority)
        _mark_off_policy(values[ACTION_GAPS], td.compute_off_policy_gap(error_mean), indices, replay.windows.off_policy)
    return n_updates, loss_sum, q_sum, td_error_sum, decay, max_priority, loss, gradient_norm


@kernel
def serve_updates(inputs: UpdateInputs, shard: Shard, channel: np.ndarray) -> None:
    """Compute ``shard`` for the thread in ``run_updates``."""
    job = receive_job(channel)
    while job != STOP:
        _run_job(job, inputs, shard)
        finish_job(channel)
        job = receive_job(channel)


@subroutine
def _sum_shards(sums: np.ndarray, column: int) -> float:
    return sums[0, column] + sums[1, column]


@subroutine
def _run_job(job: int, inputs: UpdateInputs, shard: Shard) -> None:
    sums = inputs.shard_sums[shard.thread_index]
    if job == GRADIENT_JOB:
        sums[Q_MEAN], sums[Q_SQUARE_MEAN], sums[ERROR_MEAN], sums[LOSS] = _compute_shard_gradients(inputs, shard)
    elif job == NORM_JOB:
        sums[SQUARED_NORM] = compute_squared_norm(shard.adam_table, shard.gradient_offset)
    else:
        apply_adam_step(shard.adam_table, math.sqrt(_sum_shards(inputs.shard_sums, SQUARED_NORM)), *inputs.adam_arguments)


@subroutine
def _compute_shard_gradients(inputs: UpdateInputs, shard: Shard) -> BatchMeans:
    replay = inputs.replay
    plan = shard.plan
    indices = inputs.indices[shard.start : shard.stop]
    weights = inputs.batch_values[WEIGHTS, shard.start : shard.stop]
    last_indices = np.empty(len(indices), np.int64)
    windows = np.empty((WINDOW_REWARDS + replay.n_steps, len(indices)), np.float32)
    actions = np.empty((len(indices), len(plan.branch_offsets) - 1), np.int64)
    masks = np.empty((2, len(indices) if len(replay.masks) else 1, plan.branch_offsets[-1]), np.bool_)
    masks.fill(True)
    compute_n_step_returns(replay.windows, indices, last_indices, windows)
    normalize_returns(inputs.normalization, replay.windows.gamma, windows)
    for index in range(len(inputs.parts)):
        observations, next_observations = replay.observations[index]
        gather_features(inputs.parts[index], observations, indices, inputs.normalization, plan.workspaces[TRAINING])
        for workspace in range(SELECTION, EVALUATION + 1):
            gather_features(
                inputs.parts[index], next_observations, last_indices, inputs.normalization, plan.workspaces[workspace]
            )
    _gather_actions(replay.actions, indices, inputs.action_starts, inputs.action_strides, actions)
    _gather_masks(replay.masks, indices, masks[0])
    _gather_masks(replay.next_masks, last_indices, masks[1])
    return compute_gradients(
        plan,
        actions,
        windows[RETURNS],
        windows[DISCOUNTS],
        weights,
        masks[1],
        masks[0],
        masks[0],
        weights[:0],
        inputs.batch_values[:WEIGHTS, shard.start : shard.stop],
    )


@subroutine
def _gather_actions(
    column: np.ndarray, indices: np.ndarray, starts: np.ndarray, strides: np.ndarray, actions: np.ndarray
) -> None:
    """``ActionEncoding.from_env`` of the rows at ``indices``."""
    actions.fill(0)
    for item in range(len(indices)):
        for part in range(len(starts)):
            actions[item, min(part, actions.shape[1] - 1)] += (column[indices[item], part] - starts[part]) * strides[part]


@subroutine
def _gather_masks(column: np.ndarray, indices: np.ndarray, masks: np.ndarray) -> None:
    for item in range(len(indices) if len(column) else 0):
        for action in range(masks.shape[1]):
            masks[item, action] = column[indices[item], action]


@subroutine
def _mark_off_policy(gaps: np.ndarray, min_gap: float, indices: np.ndarray, off_policy: np.ndarray) -> None:
    for item in range(len(indices) if len(off_policy) else 0):
        off_policy[indices[item]] = gaps[item] > np.float32(min_gap)
