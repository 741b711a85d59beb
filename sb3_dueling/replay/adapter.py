"""Adapts other replay buffers, such as ``HerReplayBuffer``, to the interface of ``PrioritizedReplayBuffer``."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import validation
from sb3_dueling.actions import ActionEncoding
from sb3_dueling.batch import Batch, convert_samples, map_arrays
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.replay import memory
from sb3_dueling.replay.buffer import PrioritizedReplayBuffer
from sb3_dueling.replay.protocol import PriorityUpdate, skip_priority_update
from sb3_dueling.spaces import get_subspaces

SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_UNSUPPORTED_COLUMNS = dict(
    next_masks="The env has action masks, which {} cannot store: use the default buffer, or pass `use_masking=False`.",
    skipped="The vector env resets in a step of its own, which {} cannot leave out: use the default buffer, "
    "or make the env with `autoreset_mode=AutoresetMode.SAME_STEP`.",
    turn_passed="Self-play negates the discount when the turn passes, which {} cannot store: use the default buffer.",
)


class ReplayBufferAdapter:
    """It has no priorities, and raises an error for the settings and columns that the buffer would ignore."""

    offline_dataset = None

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self.action_encoding = ActionEncoding(buffer.action_space)
        self.encoder = InputEncoder(buffer.observation_space, buffer.action_space)
        self.n_steps = getattr(buffer, "n_steps", 1)
        self.gamma = getattr(buffer, "gamma", None)
        self.prioritized = False
        self.cut_traces = False
        self.beta = 1.0
        self.n_added = 0

    @property
    def n_stored(self) -> int:
        return int(self.buffer.size()) * self.buffer.n_envs

    @property
    def can_sample(self) -> bool:
        """HER samples from complete episodes only."""
        if isinstance(self.buffer, HerReplayBuffer):
            return bool(self.buffer.ep_length[: self.buffer.size()].any())
        return self.n_stored > 0

    def configure(self, *, n_steps: int, gamma: float, encoder: InputEncoder, **settings: Any) -> None:
        reason = f"with the replay buffer class {type(self.buffer).__name__}; only PrioritizedReplayBuffer has that"
        settings["prioritized_replay"] = settings["prioritized"]
        for name in filter(settings.get, ("prioritized_replay", "cut_traces", "compress_frames")):
            validation.raise_invalid_value(name, True, f"False {reason}")
        if encoder.history:
            validation.raise_invalid_value("history_length", encoder.history.length, f"1 {reason}")
        for space in get_subspaces(encoder.observation_space).values():
            if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim > 1:
                validation.raise_invalid_value("observation_space", space, f"a MultiDiscrete with one axis {reason}")
        if isinstance(self.buffer, NStepReplayBuffer):
            self.buffer.n_steps = n_steps
            self.buffer.gamma = gamma
        elif n_steps > 1:
            validation.raise_invalid_value("n_steps", n_steps, f"1 {reason}")
        self.gamma = gamma

    def _check_columns(self, columns: Iterable[str]) -> None:
        for name in _UNSUPPORTED_COLUMNS.keys() & columns:
            raise ValueError(_UNSUPPORTED_COLUMNS[name].format(type(self.buffer).__name__))

    def prepare(self, n_new_steps: int, columns: Iterable[str]) -> None:
        self._check_columns(columns)
        parts = [part for each in vars(self.buffer).values() for part in (each.values() if type(each) is dict else [each])]
        n_bytes = sum(part.nbytes for part in parts if isinstance(part, np.ndarray))
        capacity = self.buffer.buffer_size * self.buffer.n_envs
        memory.check_available(n_bytes / capacity * min(n_new_steps, capacity - self.n_stored), 0, capacity)

    def try_append(self, *transition: Any) -> bool:
        return False

    def store(self, obs: Any, next_obs: Any, *others: Any, **columns: np.ndarray) -> None:
        self._check_columns(columns)
        self.buffer.add(map_arrays(np.copy, obs), map_arrays(np.copy, next_obs), *others)  # it may keep or reshape them
        self.n_added += self.buffer.n_envs

    def read_observations(self, indices: np.ndarray, env: VecNormalize | None = None) -> Any:
        """Return the network's inputs at ``indices``. HER trains mostly on goals that were achieved."""
        buffer = self.buffer
        positions = np.divmod(indices, buffer.n_envs)
        observations = map_arrays(lambda part: np.array(part[positions]), buffer.observations)
        if isinstance(buffer, HerReplayBuffer):
            is_relabeled = np.arange(len(indices)) % (buffer.n_sampled_goal + 1) > 0
            observations["desired_goal"][is_relabeled] = buffer.next_observations["achieved_goal"][positions][is_relabeled]
        return self.encoder.encode(env.normalize_obs(observations) if env else observations)

    def set_beta(self, beta: float) -> None:
        pass

    def rescale_priorities(self, factor: float) -> None:
        pass

    def mark_discontinuity(self) -> None:
        """As in SB3, a buffer that reads each next observation from the following row gets an end of the episode."""
        if self.buffer.optimize_memory_usage and self.n_stored:
            self.buffer.dones[self.buffer.pos - 1] = True

    def sample_batch(
        self, batch_size: int, env: VecNormalize | None, rng: np.random.Generator
    ) -> tuple[Batch, PriorityUpdate]:
        batch = convert_samples(self.buffer.sample(batch_size, env=env), self.gamma, self.action_encoding)
        observations, next_observations = map(self.encoder.encode, (batch.observations, batch.next_observations))
        return batch._replace(observations=observations, next_observations=next_observations), skip_priority_update


Replay = PrioritizedReplayBuffer | ReplayBufferAdapter


def wrap_buffer(buffer: ReplayBuffer) -> Replay:
    return buffer if isinstance(buffer, PrioritizedReplayBuffer) else ReplayBufferAdapter(buffer)


def unwrap_buffer(replay: Replay) -> ReplayBuffer:
    return replay if isinstance(replay, PrioritizedReplayBuffer) else replay.buffer


def copy_transitions(source: ReplayBuffer, buffer: PrioritizedReplayBuffer) -> PrioritizedReplayBuffer:
    """Fill an empty ``buffer`` from one of ``SB3_BUFFERS``."""
    buffer.resize(max(buffer.buffer_size, source.size()) * buffer.n_envs)
    # With optimize_memory_usage, the oldest row's observation has been overwritten by the last next observation.
    first = source.pos - source.size() + (source.optimize_memory_usage and source.full)
    for row in range(first, source.pos):
        obs = map_arrays(itemgetter(row), source.observations)
        if source.optimize_memory_usage:
            next_obs = source.observations[row + 1]
        else:
            next_obs = map_arrays(itemgetter(row), source.next_observations)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in source.timeouts[row]]
        buffer.add(obs, next_obs, source.actions[row], source.rewards[row], source.dones[row], infos)
    return buffer
