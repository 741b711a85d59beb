"""Assembles the network's inputs from the stored observations and actions."""

from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.arrays import get_array_module
from sb3_dueling.batch import map_arrays, to_numpy
from sb3_dueling.history import History
from sb3_dueling.spaces import join_parts
from sb3_dueling.type_aliases import Array, Inputs

if TYPE_CHECKING:
    from sb3_dueling.replay.buffer import PrioritizedReplayBuffer


def read_inputs(
    buffer: "PrioritizedReplayBuffer", start_indices: np.ndarray, end_indices: np.ndarray, env: VecNormalize | None
) -> tuple[Inputs, Inputs]:
    """Return the inputs for the observations at ``start_indices``, and for the next observations at ``end_indices``."""
    encoder = buffer.encoder
    history = encoder.history
    normalize = env.normalize_obs if env is not None and env.norm_obs else None
    observations, next_observations = _read_storages(buffer, start_indices, end_indices)
    if encoder.is_identity and not normalize:
        return observations, next_observations
    # Concatenated, since the overhead of each call exceeds its arithmetic.
    concatenated = map_arrays(lambda *pair: get_array_module(pair[0]).concatenate(pair), observations, next_observations)
    if normalize:
        concatenated = normalize(to_numpy(concatenated))
    state = None
    if history:
        state = _read_state(buffer, history, start_indices, end_indices)
        if normalize:
            state = history.map_observations(normalize, tuple(map(to_numpy, state)))
    inputs = encoder.encode(concatenated, state)
    n_starts = len(start_indices)
    return map_arrays(itemgetter(slice(n_starts)), inputs), map_arrays(itemgetter(slice(n_starts, None)), inputs)


def _read_storages(
    buffer: "PrioritizedReplayBuffer", start_indices: np.ndarray, end_indices: np.ndarray
) -> tuple[Inputs, Inputs]:
    if storage := buffer.storages.get(None):
        return storage.read(start_indices, end_indices)
    pairs = {key: storage.read(start_indices, end_indices) for key, storage in buffer.storages.items()}
    observations = {key: pair[0] for key, pair in pairs.items()}
    next_observations = {key: pair[1] for key, pair in pairs.items()}
    return join_parts(observations), join_parts(next_observations)


def _read_state(
    buffer: "PrioritizedReplayBuffer", history: History, start_indices: np.ndarray, end_indices: np.ndarray
) -> tuple[Array, ...]:
    from sb3_dueling.replay.past_steps import find_past_steps  # deferred: predict() does not need Numba

    indices = np.concatenate([start_indices, end_indices])
    past_indices = np.empty((len(indices), history.length - 1), np.int64)
    past_actions = np.zeros((len(indices), *history.shapes[-1]), np.int64)
    columns = buffer.columns
    find_past_steps(
        columns["dones"],
        columns["discontinuities"],
        columns.get("skipped"),
        columns["actions"],
        history.action_offsets,
        buffer.pos if buffer.full else 0,
        indices,
        len(start_indices),
        past_indices,
        past_actions,
    )
    parts = history.list_parts(_read_storages(buffer, past_indices.ravel(), end_indices[:0])[0])
    return *(part.reshape(-1, *shape) for part, shape in zip(parts, history.shapes, strict=False)), past_actions
