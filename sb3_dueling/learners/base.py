"""The update loop, which every learner shares."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import td
from sb3_dueling.batch import Batch
from sb3_dueling.learners.guards import guard_memory, guard_network, is_hooked
from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.replay.protocol import PriorityUpdate, ReplaySource

# Weight decay accumulates in the optimizer's group, under this key, until it exceeds MIN_DECAY.
PENDING_DECAY = "noise_decay_due"
MIN_DECAY = 0.01
# Bounds the pinned memory and the staleness of priorities in a call with many updates.
MAX_PENDING_UPDATES = 32


class DivergenceError(RuntimeError, ValueError):
    """The loss or its gradient is not finite. Being a ``ValueError``, it ends only one trial of the zoo's tuning."""


class UnsupportedPolicyError(Exception):
    """A fast backend cannot run this policy. The message gives the reason."""


def check_unmodified(network: DuelingQNetwork) -> None:
    """Raise ``UnsupportedPolicyError`` if the network is a subclass or has hooks."""
    if type(network) is not DuelingQNetwork:
        raise UnsupportedPolicyError(f"the network is a custom {type(network).__name__}")
    if is_hooked(network):
        raise UnsupportedPolicyError("the network has hooks")


class StepSettings(NamedTuple):
    td_target: str
    advantage_learning: float
    loss: str
    max_grad_norm: float
    tau: float  # of the soft update that ends the step; 0 for none
    penalize_illegal_actions: bool = False


class StepResult(NamedTuple):
    """In units of the reward scale, and relative to the value offset."""

    td_errors: np.ndarray  # divided by dQ/dz
    gaps: np.ndarray  # from the actions taken to the greedy ones
    q_mean: float
    q_square_mean: float
    abs_td_error_mean: float
    loss: float
    gradient_norm: float  # before clipping. If it or the loss is not finite, the step left the online weights unchanged.
    reward_scale: float
    value_offset: float


class InferenceBackend(Protocol):
    """The part of a ``Learner`` that selecting actions needs."""

    def compute_action_scores(self, observations: Any) -> np.ndarray: ...

    def is_current(self) -> bool: ...


class Learner(ABC):
    """Runs gradient updates on a policy, which remains the owner of all weights and optimizer state."""

    name: str
    uses_torch = True  # whether PyTorch does any of the arithmetic
    asynchronous = False  # whether step() returns while the device is still working

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        self.policy = policy
        self._n_threads = th.get_num_threads()
        statistics = (get_parameters_by_name(network, ["running_"]) for network in (policy.q_net, policy.q_net_target))
        self._running_statistics = list(zip(*statistics, strict=True))
        self._network_guard = guard_network(policy)
        self._memory_guard = guard_memory(policy.q_net)
        self._pending: deque[tuple[Callable[[], StepResult], PriorityUpdate]] = deque()
        self._reset_metrics()

    def run_updates(
        self,
        replay: ReplaySource,
        n_updates: int,
        batch_size: int,
        settings: StepSettings,
        env: VecNormalize | None,
        rng: np.random.Generator,
    ) -> None:
        """
        Sample and train on ``n_updates`` batches.

        An asynchronous learner only enqueues the steps. Their TD errors become priorities in the next call, or in
        ``finish_updates``, so the host does not wait for the device.
        """
        self.finish_updates()
        max_pending = MAX_PENDING_UPDATES if self.asynchronous else 0
        for _ in range(n_updates):
            batch, update_priorities = replay.sample_batch(batch_size, env, rng)
            if settings.penalize_illegal_actions:
                batch = batch.penalize_illegal_actions()
            self._pending.append((self.step(batch, settings), update_priorities))
            self.finish_updates(max_pending)

    def finish_updates(self, max_pending: int = 0) -> None:
        """Wait for all but ``max_pending`` steps, and apply their priorities and weight decay."""
        while len(self._pending) > max_pending:
            get_result, update_priorities = self._pending.popleft()
            result = get_result()
            self._check_divergence(result.loss, result.gradient_norm)
            means = result.loss, result.q_mean, result.abs_td_error_mean
            self._accumulate_metrics(1, *means, result.reward_scale, result.value_offset)
            decay = td.compute_noise_decay(result.q_mean, result.q_square_mean, result.abs_td_error_mean)
            group = self.policy.optimizer.param_groups[0]
            self._accumulate_decay(self.policy.noise_decay * float(group["lr"]) * decay)
            update_priorities(result.td_errors, result.gaps > td.compute_off_policy_gap(result.abs_td_error_mean))

    def _check_divergence(self, loss: float, gradient_norm: float) -> None:
        if not math.isfinite(loss + gradient_norm):
            self._pending.clear()
            raise DivergenceError(
                f"Training diverged: the loss is {loss} and the gradient norm {gradient_norm}. "
                "That update was not applied to the online weights. Try a lower `learning_rate`."
            )

    def _accumulate_decay(self, amount: float) -> None:
        """Decay the first dense layer once the amounts add up to ``MIN_DECAY``."""
        group = self.policy.optimizer.param_groups[0]  # it is saved with the model
        group[PENDING_DECAY] = group.get(PENDING_DECAY, 0.0) + amount
        if group[PENDING_DECAY] > MIN_DECAY:
            amount = group.pop(PENDING_DECAY)
            for layer in self.policy.q_net.get_linear_layers(0):
                if layer.weight.requires_grad:
                    self.decay_weights(layer, amount)

    def _accumulate_metrics(
        self, n_updates: int, loss_sum: float, q_sum: float, td_error_sum: float, reward_scale: float, value_offset: float
    ) -> None:
        """The sums are over ``n_updates`` batch means, in the units of a ``StepResult``."""
        self._n_unlogged_updates += n_updates
        self._loss_sum += loss_sum
        self._q_sum += q_sum * reward_scale + n_updates * value_offset
        self._td_error_sum += td_error_sum * reward_scale

    def record_metrics(self, logger: Logger) -> None:
        """Record the means over the steps that have finished since the last call."""
        if n_updates := self._n_unlogged_updates:
            logger.record("train/loss", self._loss_sum / n_updates)
            logger.record("train/q_mean", self._q_sum / n_updates)
            logger.record("train/td_error", self._td_error_sum / n_updates)
            self._reset_metrics()

    def _reset_metrics(self) -> None:
        self._n_unlogged_updates = 0
        self._loss_sum = self._q_sum = self._td_error_sum = 0.0

    @abstractmethod
    def step(self, batch: Batch, settings: StepSettings) -> Callable[[], StepResult]:
        """Run the loss, backward pass, clipping, optimizer and soft update. The returned function waits for the result."""

    @abstractmethod
    def update_target(self, tau: float) -> None:
        """target <- tau * online + (1 - tau) * target"""

    @abstractmethod
    def compute_action_scores(self, observations: Any) -> np.ndarray:
        """Return (batch, actions) scores that rank the actions as Q does."""

    def select_greedy_actions(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        """Return the index of the best legal output of each branch, as ``ActionEncoding.select_greedy_actions`` does."""
        return self.policy.action_encoding.select_greedy_actions(self.compute_action_scores(observations), masks)

    def decay_weights(self, layer: th.nn.Linear, amount: float) -> None:
        """Multiply the layer's weights by exp(-amount)."""
        layer.weight.detach().mul_(math.exp(-amount))

    def copy_running_statistics(self) -> None:
        """Copy BatchNorm's running statistics to the target network, as DQN does."""
        for online, target in self._running_statistics:
            target.copy_(online)

    def rebind_optimizer_state(self) -> None:  # noqa: B027
        """Try to stay current after the optimizer has loaded a state, if a new learner would be expensive."""

    def is_current(self) -> bool:
        """False once a network or the optimizer has been rebuilt, moved or hooked, or PyTorch's thread count has changed."""
        return self._network_guard() and self._n_threads == th.get_num_threads()

    def has_same_parameters(self) -> bool:
        """A cheaper part of ``is_current``: whether the online parameters' ``data_ptr`` values are unchanged."""
        return self._memory_guard()
