"""ε-greedy exploration for the training envs: how often a step is random, and which action it then takes."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from sb3_dueling.config import DQNConfig
from sb3_dueling.jit import exact_kernel, subroutine
from sb3_dueling.type_aliases import Observations

HOLD_EXPONENT = 2.0
# Caps an action's count above the least-taken one's, so a formerly greedy action is retried within this many rounds.
MAX_COUNT_DIFFERENCE = 20
NOVELTY_DISCOUNT = 0.9
RESAMPLE_INTERVAL = 1000  # steps, after which a running episode resamples its exploration parameters
# Bounds of the count table. A state that does not fit counts as unvisited each time, so its random actions are uniform.
MAX_STATES = 2**17
MAX_COUNTS = 2**21
MAX_PROBES = 8
_CRC_TABLE = np.array([crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.int64)
_START, _ACTION, _DURATION, _EPSILON, _NOVELTY = range(5)  # the uses of the random numbers of a step

ENV_STATE_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("held_action", "hold_steps_left", "episode_steps_left", "last_row", "last_action")),
        ("epsilon_quantile", np.float64),  # from 0 to 1: determines this episode's ε
        ("seeks_novelty", np.bool_),  # whether exploratory steps maximize the novelty score
    ],
    align=True,
)


class Exploration:
    """
    A random action lasts n ≤ ``max_hold`` steps, with a probability proportional to n^-2 (Dabney et al. 2021, "εz-greedy").
    That reaches states which independent random steps almost never do.
    Holds start less often than ε, so that ε stays the fraction of steps that are random.

    With ``exploration_round_robin``, the action is sampled among those with the lowest count in the state.
    Uniform sampling would repeat known actions, and may miss the only rewarded one.

    With ``exploration_per_episode``, each episode samples its own ε, whose mean is ``epsilon``. Most episodes are then nearly
    greedy, and last long even where one random action is fatal. Half of them explore toward the least-taken reachable action.

    Each action branch, delimited by ``branch_offsets``, explores independently.
    """

    def __init__(self, n_envs: int, branch_offsets: Sequence[int]) -> None:
        # A record's fields are attributes in Python too, for NUMBA_DISABLE_JIT=1.
        self._env_states = np.zeros((n_envs, len(branch_offsets) - 1), (np.record, ENV_STATE_DTYPE))
        self._branch_offsets = np.array(branch_offsets)
        n_actions = branch_offsets[-1]
        n_states = max(min(MAX_STATES, MAX_COUNTS // n_actions), 1)
        # For each state: its checksum + 1 (0 in a free row), each action's count, and the novelty of its successor.
        # The last row is for all other states.
        self._table = np.zeros((n_states + 1, 1 + 2 * n_actions))
        self._all_legal = np.ones((n_envs, n_actions), bool)
        self._uniforms = np.empty((*self._env_states.shape, 5))
        self._max_hold = 1
        self._hold_distribution = _compute_hold_distribution(1)
        self.end_episodes(slice(None))

    def end_episodes(self, env_indices: np.ndarray | list[int] | slice) -> None:
        self._env_states["episode_steps_left"][env_indices] = -1

    def explore(
        self,
        actions: np.ndarray,
        epsilon: float,
        masks: np.ndarray | None,
        states: Observations,
        config: DQNConfig,
        rng: np.random.Generator,
    ) -> None:
        """Replace some of the greedy ``actions`` by legal random ones."""
        if config.exploration_max_hold != self._max_hold:
            self._max_hold = config.exploration_max_hold
            self._hold_distribution = _compute_hold_distribution(config.exploration_max_hold)
            self._env_states["hold_steps_left"] = 0
        _explore(
            actions.ravel(),
            float(epsilon),
            config.exploration_per_episode,
            self._all_legal if masks is None else masks,
            _serialize_states(states) if config.exploration_round_robin else b"",
            rng.random(out=self._uniforms),
            self._env_states,
            self._table,
            self._branch_offsets,
            *self._hold_distribution,
        )

    def get_count_table(self) -> np.ndarray:
        """Return the rows of the count table that are in use."""
        return self._table[:-1][self._table[:-1, 0] > 0]

    def load_count_table(self, rows: np.ndarray) -> None:
        for row in rows:
            self._table[_find_row(self._table, int(row[0]) - 1), : len(row)] = row


def _compute_hold_distribution(max_hold: int) -> tuple[np.ndarray, float]:
    """Return the cumulative probabilities of the hold durations, and the mean duration."""
    durations = np.arange(1, max_hold + 1)
    probabilities = durations**-HOLD_EXPONENT / np.sum(durations**-HOLD_EXPONENT)
    return probabilities.cumsum(), float(probabilities @ durations)


def _serialize_states(states: Observations) -> bytes:
    """Return the bytes of each env's state, one env after another."""
    if not isinstance(states, dict):
        return states.tobytes()
    parts = [part for value in states.values() for part in (value.values() if isinstance(value, dict) else [value])]
    if len(parts[0]) == 1:
        return b"".join([part.tobytes() for part in parts])
    return np.concatenate([np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8) for part in parts], 1).tobytes()


@exact_kernel
def _explore(
    actions: np.ndarray,
    epsilon: float,
    per_episode: bool,
    masks: np.ndarray,
    states: bytes,
    uniforms: np.ndarray,
    env_states: np.ndarray,
    table: np.ndarray,
    branch_offsets: np.ndarray,
    cumulative_probabilities: np.ndarray,
    mean_duration: float,
) -> None:
    n_actions = masks.shape[1]
    n_envs, n_branches = env_states.shape
    state_size = len(states) // n_envs
    novelties = np.empty(n_actions)
    row = 0
    env_state: Any
    for index in range(len(actions)):
        env_index = index // n_branches
        branch = index % n_branches
        start = branch_offsets[branch]
        stop = branch_offsets[branch + 1]
        env_state = env_states[env_index, branch]
        mask = masks[env_index, start:stop]
        scores = novelties[start:stop]
        action_uniform = uniforms[env_index, branch, _ACTION]
        if branch == 0:
            row = _find_row(table, _compute_checksum(states, env_index * state_size, state_size) if state_size else -1)
        counts = table[row, 1 + start : 1 + stop]
        successor_novelties = table[row, 1 + n_actions + start : 1 + n_actions + stop]
        is_visited = False
        for action in range(stop - start):
            scores[action] = max(1 / (1 + counts[action]), successor_novelties[action]) * mask[action]
            is_visited |= counts[action] > 0
        if env_state.episode_steps_left >= 0:
            table[env_state.last_row, 1 + n_actions + start + env_state.last_action] = NOVELTY_DISCOUNT * _find_max(scores)
        if env_state.episode_steps_left <= 0:
            env_state.episode_steps_left = RESAMPLE_INTERVAL
            env_state.hold_steps_left = 0
            env_state.epsilon_quantile = uniforms[env_index, 0, _EPSILON]
            env_state.seeks_novelty = uniforms[env_index, 0, _NOVELTY] < 0.5
        rate = env_state.epsilon_quantile ** (1 / epsilon - 1) if per_episode and epsilon > 0 else epsilon
        if n_branches > 1:  # so that ε stays the fraction of steps with at least one random branch
            rate = 1 - (1 - rate) ** (1 / n_branches)

        if rate == 0 or not mask[env_state.held_action]:
            env_state.hold_steps_left = 0
        if not env_state.hold_steps_left and uniforms[env_index, branch, _START] < rate / (rate + mean_duration * (1 - rate)):
            env_state.held_action = _sample_least_taken(counts, mask, action_uniform)
            env_state.hold_steps_left = _sample_duration(cumulative_probabilities, uniforms[env_index, branch, _DURATION])
        if env_state.hold_steps_left:
            env_state.hold_steps_left -= 1
            seeks_novelty = per_episode and env_state.seeks_novelty and is_visited
            actions[index] = _sample_argmax(scores, action_uniform) if seeks_novelty else env_state.held_action

        selected_action = actions[index]
        counts[selected_action] += 1  # immediately, so that other envs in this state see it
        successor_novelties[selected_action] = 0  # stays 0 if the episode ends at this step
        env_state.last_row = row
        env_state.last_action = selected_action
        env_state.episode_steps_left -= 1


# These use loops, since NumPy's functions take seconds to compile.


@subroutine
def _find_max(values: np.ndarray) -> float:
    max_value = values[0]
    for value in values:
        max_value = max(max_value, value)
    return max_value


@subroutine
def _sample_duration(cumulative_probabilities: np.ndarray, uniform: float) -> int:
    duration = 1
    while duration < len(cumulative_probabilities) and cumulative_probabilities[duration - 1] < uniform:
        duration += 1
    return duration


@subroutine
def _sample_least_taken(counts: np.ndarray, mask: np.ndarray, uniform: float) -> int:
    scores = np.empty(len(counts))
    for action in range(len(counts)):
        scores[action] = -counts[action] if mask[action] else -np.inf
    max_count = MAX_COUNT_DIFFERENCE - _find_max(scores)
    for action in range(len(counts)):
        counts[action] = min(counts[action], max_count)
    return _sample_argmax(scores, uniform)


@subroutine
def _sample_argmax(scores: np.ndarray, uniform: float) -> int:
    max_score = _find_max(scores)
    n_ties = 0
    for score in scores:
        n_ties += score == max_score
    n_skipped = int(uniform * n_ties)
    for index in range(len(scores)):
        n_skipped -= scores[index] == max_score
        if n_skipped < 0:
            break
    return index


@subroutine
def _compute_checksum(states: bytes, start: int, size: int) -> int:
    """Return the CRC-32 that identifies a state in checkpoints."""
    value = 0xFFFFFFFF
    for index in range(start, start + size):
        value = _CRC_TABLE[(value ^ states[index]) & 0xFF] ^ (value >> 8)
    return value ^ 0xFFFFFFFF


@exact_kernel
def _find_row(table: np.ndarray, checksum: int) -> int:
    for probe in range(MAX_PROBES if checksum >= 0 else 0):
        row = (checksum + probe) % (len(table) - 1)
        if table[row, 0] == 0 or table[row, 0] == checksum + 1:
            table[row, 0] = checksum + 1
            return row
    table[-1].fill(0)
    return len(table) - 1
