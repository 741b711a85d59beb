"""Samples a batch from a replay buffer and its offline dataset."""

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import td
from sb3_dueling.batch import Batch, map_arrays, to_numpy
from sb3_dueling.replay.buffer import PrioritizedReplayBuffer
from sb3_dueling.replay.protocol import PriorityUpdate, skip_priority_update
from sb3_dueling.reward_scaling import RewardBaseline
from sb3_dueling.schedules import RAMP_UP_TRANSITIONS

# The online steps over which the weight of the conservative term (Kumar et al. 2020) decays to 0.
CQL_DECAY_STEPS = 2_000


class MixedReplaySampler:
    """
    Samples each batch partly from a replay buffer and partly from its offline dataset.

    :param buffer: The replay buffer, which must have an offline dataset
    :param offline: Whether training runs without an env, so that the CQL weight must not decay
    :param baseline: What to subtract from the dataset's rewards
    """

    def __init__(
        self, buffer: PrioritizedReplayBuffer, offline: bool, cql_weight: float, baseline: RewardBaseline | None
    ) -> None:
        assert buffer.offline_dataset is not None
        self.buffer = buffer
        self.dataset = buffer.offline_dataset
        self.dataset.n_steps = buffer.n_steps
        self.dataset.gamma = buffer.gamma
        self.dataset.cut_traces = buffer.cut_traces
        self.dataset.action_encoding = buffer.action_encoding
        self.baseline = baseline
        self.cql_weight = cql_weight * (1 if offline else max(1 - buffer.n_added / CQL_DECAY_STEPS, 0))
        # Proportional to the sizes, but online transitions soon get half of a batch, however large the dataset is.
        size_fraction = buffer.n_stored / (buffer.n_stored + self.dataset.n_stored)
        self.online_fraction = max(size_fraction, min(buffer.n_stored / RAMP_UP_TRANSITIONS, 1) / 2)

    def sample_batch(
        self, batch_size: int, env: VecNormalize | None, rng: np.random.Generator
    ) -> tuple[Batch, PriorityUpdate]:
        n_online = min(int(batch_size * self.online_fraction + rng.random()), batch_size)
        batches = []
        update_online_priorities: PriorityUpdate = skip_priority_update
        update_offline_priorities: PriorityUpdate = skip_priority_update
        if n_online:
            batch, update_online_priorities = self.buffer.sample_batch(n_online, env, rng)
            batch = to_numpy(batch)
            # Importance weights are relative to the batch's maximum, and those of the dataset are all 1.
            batches.append(batch._replace(weights=batch.weights / batch.weights.mean()))
        if n_online < batch_size:
            batch, update_offline_priorities = self._sample_dataset(batch_size - n_online, env, rng)
            batches.append(batch)
        batch = self._concatenate_batches(batches)
        if self.cql_weight:
            cql_masks = self.dataset.action_encoding.one_hot_encode(batch.actions)
            cql_masks[:n_online] = True if batch.masks is None else batch.masks[:n_online]
            cql_weights = np.full(batch_size, self.cql_weight, np.float32)
            cql_weights[:n_online] = 0
            batch = batch._replace(cql_masks=cql_masks, cql_weights=cql_weights)

        def update_priorities(td_errors: np.ndarray, off_policy: np.ndarray) -> None:
            update_online_priorities(td_errors[:n_online], off_policy[:n_online])
            update_offline_priorities(td_errors[n_online:], off_policy[n_online:])

        return batch, update_priorities

    def _sample_dataset(
        self, batch_size: int, env: VecNormalize | None, rng: np.random.Generator
    ) -> tuple[Batch, PriorityUpdate]:
        baseline = self.baseline or RewardBaseline(0.0, 0.0)
        self.dataset.reward_baseline = baseline.reward
        batch, update_priorities = self.dataset.sample_batch(batch_size, env, rng)
        self.dataset.reward_baseline = 0.0
        # Add the baseline's value as a constant, so that Q does not depend on the number of remaining steps.
        returns = td.subtract_value_offset(batch.returns, batch.discounts, -baseline.value)
        return batch._replace(returns=returns), update_priorities

    def _concatenate_batches(self, batches: list[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        if any(batch.next_masks is not None for batch in batches):
            batches = [self._add_default_masks(batch) for batch in batches]
        return map_arrays(lambda *arrays: np.concatenate(arrays), *batches)

    def _add_default_masks(self, batch: Batch) -> Batch:
        """Every action is legal in a transition that has no masks."""
        missing_fields = [name for name in ("masks", "next_masks") if getattr(batch, name) is None]
        return batch._replace(
            **{name: np.ones((len(batch.actions), self.dataset.action_encoding.n_outputs), bool) for name in missing_fields}
        )
