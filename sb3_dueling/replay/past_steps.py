"""Finds the steps that precede a transition in its episode, so that a history is stored nowhere."""

import numpy as np

from sb3_dueling.jit import exact_kernel


@exact_kernel
def find_past_steps(
    dones: np.ndarray,
    discontinuities: np.ndarray,
    skipped: np.ndarray | None,
    actions: np.ndarray,
    action_offsets: np.ndarray,
    oldest_row: int,
    indices: np.ndarray,
    n_current: int,
    past_indices: np.ndarray,
    past_actions: np.ndarray,
) -> None:
    """
    Walk back from each index, until an episode's end, a discontinuity, an autoreset step or ``oldest_row``.

    :param actions: (rows, n_envs, parts). The arrays before it are (rows, n_envs).
    :param indices: Transitions, as ``row * n_envs + env``. The first ``n_current`` get the past of their observations.
        The others get that of their next observations, which ends with the transition itself.
    :param past_indices: (batch, steps). It receives the transitions, oldest first. An episode's first one repeats.
    :param past_actions: (batch, steps, parts) zeros. It receives their actions plus ``action_offsets``, except for repeats.
    """
    n_rows, n_envs = dones.shape
    n_steps = past_indices.shape[1]
    for item in range(len(indices)):
        row, env = divmod(indices[item], n_envs)
        for step in range(n_steps - 1, -1, -1):
            exists = True
            if item < n_current or step < n_steps - 1:
                previous_row = row - 1 if row else n_rows - 1
                exists = not (row == oldest_row or dones[previous_row, env] or discontinuities[previous_row, env])
                if skipped is not None and skipped[previous_row, env]:
                    exists = False
                if exists:
                    row = previous_row
            past_indices[item, step] = row * n_envs + env
            for part in range(len(action_offsets) if exists else 0):
                past_actions[item, step, part] = actions[row, env, part] + action_offsets[part]
