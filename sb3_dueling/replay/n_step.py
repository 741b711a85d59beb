"""n-step returns, computed at sampling time, so that n and gamma can change and no episode loses its last transitions."""

import numpy as np
from numba import boolean, float32, float64, int64, types

from sb3_dueling.jit import exact_kernel, shared_kernel
from sb3_dueling.replay.protocol import WindowColumns

# The rows of the outputs: the discounted return, gamma^length, the same but 0 after a termination, and then each reward.
RETURNS, WINDOW_DISCOUNTS, DISCOUNTS, WINDOW_REWARDS = range(4)
_COLUMNS_TYPE = types.NamedTuple([*[float32[::1]] * 3, *[boolean[::1]] * 3, int64, int64, float64, float64], WindowColumns)


@shared_kernel(_COLUMNS_TYPE, int64[:], int64[::1], float32[:, ::1], decorator=exact_kernel)
def compute_n_step_returns(columns: WindowColumns, indices: np.ndarray, last_indices: np.ndarray, outputs: np.ndarray) -> None:
    """
    Sum up to n rewards from each index. A window ends early at an episode's end, a discontinuity or the last row.

    :param indices: Each window's first transition, as ``row * n_envs + env``
    :param last_indices: Output array for each window's last transition
    :param outputs: Output array, (``WINDOW_REWARDS`` + n, batch)
    """
    rewards, dones, timeouts, discontinuities, off_policy, turn_passed, n_envs, last_row, gamma, reward_baseline = columns
    n_steps = len(outputs) - WINDOW_REWARDS
    outputs.fill(0)
    for item in range(len(indices)):
        index = indices[item]
        discount = sign = 1.0
        for step in range(n_steps):
            reward = sign * (rewards[index] - reward_baseline)
            outputs[WINDOW_REWARDS + step, item] = reward
            outputs[RETURNS, item] += discount * reward
            discount *= gamma
            if len(turn_passed) and turn_passed[index]:
                sign = -sign
            if dones[index] or discontinuities[index] or 0 <= index - last_row * n_envs < n_envs or step == n_steps - 1:
                break
            next_index = index + n_envs if index + n_envs < len(rewards) else index + n_envs - len(rewards)
            if len(off_policy) and off_policy[next_index]:
                break
            index = next_index
        last_indices[item] = index
        outputs[WINDOW_DISCOUNTS, item] = sign * discount
        outputs[DISCOUNTS, item] = 0 if dones[index] and not timeouts[index] else sign * discount
