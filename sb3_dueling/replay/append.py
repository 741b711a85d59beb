"""The usual case of ``PrioritizedReplayBuffer.add`` in one Numba call."""

import numpy as np

from sb3_dueling.jit import exact_kernel


@exact_kernel
def append_continuing_step(
    obs: np.ndarray,
    next_obs: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    start: int,
    matrices: tuple[np.ndarray, np.ndarray],
    columns: tuple[np.ndarray, ...],
) -> bool:
    """
    Write one transition for each env from index ``start`` on, if all are finite, continue the previous row and end no
    episode. Otherwise write nothing, and return False. The observations and the actions are flattened.
    """
    stored_obs, stored_next_obs = matrices
    stored_actions, stored_rewards, stored_dones, timeouts, discontinuities, off_policy = columns
    n_envs = len(dones)
    width = stored_obs.shape[1]
    n_parts = stored_actions.shape[1]
    if not (len(obs) == len(next_obs) == n_envs * width and len(actions) == n_envs * n_parts and len(rewards) == n_envs):
        return False
    is_usual = True
    for env in range(n_envs):
        is_usual &= np.isfinite(rewards[env]) and not dones[env]
        for column in range(width):
            is_usual &= np.isfinite(next_obs[env * width + column])
            is_usual &= obs[env * width + column] == stored_next_obs[start - n_envs + env, column]
    for env in range(n_envs if is_usual else 0):
        index = start + env
        for column in range(width):
            stored_obs[index, column] = obs[env * width + column]
            stored_next_obs[index, column] = next_obs[env * width + column]
        for part in range(n_parts):
            stored_actions[index, part] = actions[env * n_parts + part]
        stored_rewards[index] = rewards[env]
        stored_dones[index] = timeouts[index] = 0
        discontinuities[index] = False
        if len(off_policy):
            off_policy[index] = False
    return is_usual
