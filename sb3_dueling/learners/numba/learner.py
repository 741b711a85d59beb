"""The gradient step for small networks on a CPU, where PyTorch spends nearly all its time in call overhead."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_dueling.batch import Batch, to_numpy
from sb3_dueling.jit import bind_types
from sb3_dueling.learners.base import PENDING_DECAY, Learner, StepResult, StepSettings
from sb3_dueling.learners.numba.adam import NumbaAdam
from sb3_dueling.learners.numba.backprop import Backprop, BatchMeans
from sb3_dueling.learners.numba.channel import NO_CHANNEL, Channel
from sb3_dueling.learners.numba.extractors import FlatExtractor, TorchExtractor
from sb3_dueling.learners.numba.matmul import TILE_COLUMNS
from sb3_dueling.learners.numba.updates import Shard, UpdateInputs, UpdateSums, run_updates, serve_updates
from sb3_dueling.learners.numba.vec_normalize import read_normalization
from sb3_dueling.learners.threads import WorkerThread
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.replay.protocol import ReplaySource

MIN_PARALLEL_ADAM_WEIGHTS = 500_000  # below it, waking the second thread costs more than it saves
MAX_KERNEL_UPDATES = 64  # in one call, which bounds the memory of its random numbers and the delay of Ctrl-C


class NumbaLearner(Learner):
    """Runs on NumPy views of the torch parameters. Raises ``UnsupportedPolicyError`` for any other network."""

    name = "Numba"
    _channel: Channel  # of a subclass that makes two shards
    _adam_worker: WorkerThread | None = None

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        super().__init__(policy)
        self.backprop = Backprop(policy)
        self.adam = NumbaAdam(policy, self.backprop.online.gradients.claimed)
        extractor = self.backprop.online.extractor
        self._flat_extractor: FlatExtractor | None = None  # if one kernel can run all updates
        if type(extractor) is FlatExtractor and not extractor.pixel_rows and not self.adam.lazy_columns:
            self._flat_extractor = extractor
        self._kernel_key: tuple = ()
        self.uses_torch = isinstance(extractor, TorchExtractor)
        if self.uses_torch:
            self.name = f"Numba, with {type(policy.q_net.features_extractor).__name__} in eager PyTorch"

    def run_updates(
        self,
        replay: ReplaySource,
        n_updates: int,
        batch_size: int,
        settings: StepSettings,
        env: VecNormalize | None,
        rng: np.random.Generator,
    ) -> None:
        extractor = self._flat_extractor
        arrays = normalization = None
        if extractor and not settings.penalize_illegal_actions and isinstance(replay, PrioritizedReplayBuffer):
            arrays = replay.get_arrays()
        if extractor and arrays:
            normalization = read_normalization(env, extractor.feature_rows, extractor.n_features)
        if extractor is None or arrays is None or normalization is None:
            super().run_updates(replay, n_updates, batch_size, settings, env, rng)
            return
        assert isinstance(replay, PrioritizedReplayBuffer)
        if (key := (batch_size, settings, arrays.observations[0][0].dtype)) != self._kernel_key:
            self._prepare_kernel(extractor, batch_size, settings)
            self._kernel_key = key
        adam = self.adam
        adam.attach_gradients()
        learning_rate = float(adam.group["lr"])
        adam_arguments = float(settings.max_grad_norm), float(settings.tau), learning_rate, adam.get_hyperparameters()
        decay_rate = self.policy.noise_decay * learning_rate
        replay.last_indices = np.empty(batch_size, np.int64)
        inputs = UpdateInputs(arrays, normalization, adam_arguments, replay.last_indices, *self._constant_inputs)
        for start in range(0, n_updates, MAX_KERNEL_UPDATES):
            uniforms = rng.random((min(n_updates - start, MAX_KERNEL_UPDATES), batch_size))
            while len(uniforms):
                sums = UpdateSums(*self._call_kernel(inputs, decay_rate, adam.group.get(PENDING_DECAY, 0.0), uniforms))
                replay.sampler.max_priority = max(replay.sampler.max_priority, sums.max_priority)
                units = self.backprop.reward_scale.item(), self.backprop.value_offset.item()
                self._accumulate_metrics(sums.n_updates, sums.loss_sum, sums.q_sum, sums.td_error_sum, *units)
                self._accumulate_decay(sums.decay)
                self._check_divergence(sums.last_loss, sums.last_gradient_norm)
                uniforms = uniforms[sums.n_updates :]

    def _prepare_kernel(self, extractor: FlatExtractor, batch_size: int, settings: StepSettings) -> None:
        actions = self.policy.action_encoding
        outputs = np.empty((3, batch_size), np.float32), np.zeros((2, 5))
        self._constant_inputs = tuple(extractor.parts.values()), actions.part_starts, actions.part_strides, *outputs
        self._shards = self._make_shards(batch_size, settings)
        self._kernels: list[Callable] = []  # one for each shard, bound at the first call

    def _make_shards(self, batch_size: int, settings: StepSettings) -> list[Shard]:
        return [Shard(0, 0, batch_size, self.backprop.get_plan(batch_size, settings, 1 / batch_size), self.adam.table, 0)]

    def _call_kernel(self, inputs: UpdateInputs, *arguments: Any) -> tuple:
        shards = self._shards[0], self._shards[-1]
        if not self._kernels:
            self._kernels = [
                bind_types(run_updates, (inputs, shards, *arguments, NO_CHANNEL)),
                *(bind_types(serve_updates, (inputs, shard, NO_CHANNEL)) for shard in self._shards[1:]),
            ]
        if len(self._shards) == 1:
            return self._kernels[0](inputs, shards, *arguments, NO_CHANNEL)
        send_jobs = partial(self._kernels[0], inputs, shards, *arguments)
        return self._channel.run(send_jobs, partial(self._kernels[1], inputs, shards[1]))

    def step(self, batch: Batch, settings: StepSettings) -> Callable[[], StepResult]:
        if not isinstance(batch.actions, np.ndarray):
            batch = to_numpy(batch)
        if self.uses_torch:
            self.policy.set_training_mode(False)
        for columns in self.adam.lazy_columns.values():
            columns.prepare(batch, settings.tau)
        errors_and_gaps = np.empty((2, len(batch.actions)), np.float32)
        q_mean, q_square_mean, error_mean, loss = self._compute_gradients(batch, settings, errors_and_gaps)
        gradient_norm = math.nan
        if math.isfinite(loss):
            gradient_norm = self.adam.step(
                settings.max_grad_norm, settings.tau, self.backprop.unused_parameters, self._adam_worker
            )
        if settings.tau and math.isfinite(gradient_norm):
            self.copy_running_statistics()
        units = self.backprop.reward_scale.item(), self.backprop.value_offset.item()
        result = StepResult(
            errors_and_gaps[0], errors_and_gaps[1], q_mean, q_square_mean, error_mean, loss, gradient_norm, *units
        )
        return lambda: result

    def _compute_gradients(self, batch: Batch, settings: StepSettings, errors_and_gaps: np.ndarray) -> BatchMeans:
        return self.backprop.compute_gradients(batch, settings, 1 / len(batch.actions), errors_and_gaps)

    def update_target(self, tau: float) -> None:
        self.adam.update_target(tau)
        self.copy_running_statistics()

    def decay_weights(self, layer: nn.Linear, amount: float) -> None:
        if columns := self.adam.lazy_columns.get(layer.weight):
            columns.apply_decay(amount)
        else:  # PyTorch would wake its threads for a large layer
            layer.weight.detach().numpy()[:] *= np.float32(math.exp(-amount))

    def compute_action_scores(self, observations: Any) -> np.ndarray:
        if self.uses_torch:
            self.policy.set_training_mode(False)
        return self.backprop.online.compute_action_scores(observations)

    def select_greedy_actions(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        if self.uses_torch:
            return super().select_greedy_actions(observations, masks)
        return self.backprop.online.select_greedy_actions(observations, self.backprop.all_legal if masks is None else masks)

    def is_current(self) -> bool:
        return super().is_current() and self.adam.is_current()


class TwoThreadLearner(NumbaLearner):
    """Computes half of each batch on a second thread. The extractor must have Numba kernels."""

    name = "Numba on two threads"

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        super().__init__(policy)
        self._worker = WorkerThread()
        self._channel = Channel(self._worker)
        self._worker_backprop = Backprop(policy)
        if len(self.backprop.online.gradients.vector) >= MIN_PARALLEL_ADAM_WEIGHTS:
            self._adam_worker = self._worker

    def _make_shards(self, batch_size: int, settings: StepSettings) -> list[Shard]:
        if not (halves := _split_batch(batch_size)):
            return super()._make_shards(batch_size, settings)
        backprops = self.backprop, self._worker_backprop
        first_address, second_address = (backprop.online.gradients.vector.ctypes.data for backprop in backprops)
        shards = []
        for index, (rows, backprop, table) in enumerate(zip(halves, backprops, self.adam.table_halves, strict=True)):
            plan = backprop.get_plan(rows.stop - rows.start, settings, 1 / batch_size)
            shards.append(Shard(index, rows.start, rows.stop, plan, table, second_address - first_address))
        return shards

    def _compute_gradients(self, batch: Batch, settings: StepSettings, errors_and_gaps: np.ndarray) -> BatchMeans:
        batch_size = len(batch.actions)
        if not (halves := _split_batch(batch_size)):
            return super()._compute_gradients(batch, settings, errors_and_gaps)

        def compute_half(backprop: Backprop, rows: slice) -> BatchMeans:
            return backprop.compute_gradients(batch.slice_rows(rows), settings, 1 / batch_size, errors_and_gaps[:, rows])

        first, second = self._worker.run_in_parallel(
            partial(compute_half, self.backprop, halves[0]), partial(compute_half, self._worker_backprop, halves[1])
        )
        self.backprop.online.gradients.vector += self._worker_backprop.online.gradients.vector
        return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]

    def is_current(self) -> bool:
        # Threads do not survive a fork.
        return super().is_current() and self._worker.thread.is_alive() and self._channel.is_idle


def _split_batch(batch_size: int) -> list[slice]:
    """Return the rows of each thread, or [] if the batch is too small to split."""
    split_index = math.ceil(batch_size / 2 / TILE_COLUMNS) * TILE_COLUMNS
    return [slice(0, split_index), slice(split_index, batch_size)] if split_index < batch_size else []
