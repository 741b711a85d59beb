"""The offline dataset: a second buffer, with one env, whose transitions are never overwritten."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.offline.episodes import Transitions
from sb3_dueling.replay.adapter import Replay
from sb3_dueling.replay.buffer import PrioritizedReplayBuffer
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.replay.storage import ArrayStorage
from sb3_dueling.spaces import Key, get_part, split_parts

NORMALIZER_SAMPLE_SIZE = 10_000


def extend_dataset(buffer: PrioritizedReplayBuffer, transitions: Transitions) -> None:
    if buffer.offline_dataset is None:
        buffer.offline_dataset = PrioritizedReplayBuffer(
            1, buffer.observation_space, buffer.action_space, "cpu", prioritized=False, compress_frames=buffer.compress_frames
        )
    dataset = buffer.offline_dataset
    dataset.set_encoder(buffer.encoder)
    rows = slice(dataset.pos, dataset.pos + len(transitions.rewards))
    if rows.stop >= dataset.buffer_size:
        dataset.resize(max(rows.stop + 1, 2 * dataset.buffer_size))
    for key, storage in dataset.storages.items():
        obs = get_part(transitions.observations, key)
        next_obs = get_part(transitions.next_observations, key)
        if isinstance(storage, ArrayStorage):
            shape = storage.obs_entries[rows].shape
            storage.obs_entries[rows] = obs.reshape(shape)
            storage.next_obs_entries[rows] = next_obs.reshape(shape)
        else:
            for row, pair in enumerate(zip(obs, next_obs, strict=True), rows.start):
                storage.write(row, *pair)
    columns = dict(
        actions=transitions.actions,
        rewards=transitions.rewards,
        dones=transitions.terminations if buffer.handle_timeout_termination else transitions.episode_ends,
        discontinuities=transitions.episode_ends,
        masks=transitions.masks,
        next_masks=transitions.next_masks,
        turn_passed=transitions.turn_passed,
    )
    for name, values in columns.items():
        if values is not None:
            dataset.columns[name][rows] = values.reshape(dataset.columns[name][rows].shape)
    dataset.pos = rows.stop


def transfer_dataset(source: Replay, destination: Replay) -> None:
    """Move the dataset of ``source`` to the buffer that replaces it."""
    dataset = source.offline_dataset
    if dataset is None:
        return
    if not isinstance(destination, PrioritizedReplayBuffer):
        raise ValueError(
            f"The model has an offline dataset, which {type(destination.buffer).__name__} cannot store: "
            "use a PrioritizedReplayBuffer."
        )
    if destination.offline_dataset is None:
        destination.offline_dataset = dataset
    elif not _are_datasets_equal(dataset, destination.offline_dataset):
        raise ValueError(
            f"The model has an offline dataset of {dataset.pos:,} steps, and the loaded buffer another of "
            f"{destination.offline_dataset.pos:,}. To have both, load first and call add_episodes() afterwards. "
            "To resume a run, add the episodes that it had."
        )


def _are_datasets_equal(first: PrioritizedReplayBuffer, second: PrioritizedReplayBuffer) -> bool:
    if first.pos != second.pos:
        return False
    names = ["actions", "rewards", "dones", "discontinuities"]
    mask_names = ["next_masks"] if first.has_derived_masks or second.has_derived_masks else ["masks", "next_masks"]
    names += [name for name in (*mask_names, TURN_PASSED) if name in first.columns and name in second.columns]
    pairs: list[tuple] = [(first.columns[name], second.columns[name]) for name in names]
    for key, storage in first.storages.items():
        pairs.append((storage.observations, second.storages[key].observations))
        pairs.append((storage.next_observations, second.storages[key].next_observations))
    # In slices, since frames are assembled into observations on access.
    slices = [slice(start, min(start + 1024, first.pos)) for start in range(0, first.pos, 1024)]
    return all(np.array_equal(left[rows], right[rows]) for left, right in pairs for rows in slices)


def initialize_normalizer(normalizer: VecNormalize, dataset: PrioritizedReplayBuffer) -> None:
    """Fit an unfitted ``normalizer`` to the dataset, so that the network trains and acts in the same units."""
    if not normalizer.training or normalizer.ret_rms.count >= 1:
        return
    sample_size = min(dataset.pos, NORMALIZER_SAMPLE_SIZE)
    if normalizer.norm_obs:
        rows = np.linspace(0, dataset.pos - 1, sample_size).astype(int)
        statistics_by_key: dict[Key, RunningMeanStd] = split_parts(normalizer.obs_rms)
        for key, statistics in statistics_by_key.items():
            statistics.update(dataset.storages[key].observations[rows, 0].astype(np.float64))
    returns = dataset.rewards[:sample_size, 0].astype(np.float64)
    for step in np.flatnonzero(~dataset.columns["discontinuities"][: sample_size - 1, 0]):
        returns[step + 1] += normalizer.gamma * returns[step]
    normalizer.ret_rms.update(returns)
