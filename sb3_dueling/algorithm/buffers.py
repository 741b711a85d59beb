"""Builds a replay buffer from a ``DQNConfig``, and keeps the two consistent."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.config import BUFFER_SETTINGS, DQNConfig
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.normalization import compute_fit_interval
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.replay.adapter import Replay, unwrap_buffer

# A growing buffer holds at least this fraction of the lifetime timesteps.
# With the transitions of a much older policy, LunarLander often never learns to land.
MIN_LIFETIME_FRACTION = 1 / 5
# It also grows to keep this many terminations. Without any, the action gaps of a good policy vanish.
MIN_TERMINATIONS = 10


def create_buffer(
    config: DQNConfig, observation_space: spaces.Space, action_space: spaces.Space, device: th.device, env: VecEnv | None
) -> ReplayBuffer:
    """Until ``update_capacity`` is called it has its maximum size, so that transitions added by a script are all kept."""
    buffer_class = config.replay_buffer_class or PrioritizedReplayBuffer
    kwargs: dict[str, Any] = dict(n_envs=config.context.n_envs, optimize_memory_usage=config.optimize_memory_usage)
    if issubclass(buffer_class, HerReplayBuffer):
        kwargs["env"] = require_env(env)
    kwargs = config.replay_buffer_kwargs | kwargs
    return buffer_class(config.max_buffer_size, observation_space, action_space, device=device, **kwargs)


def require_env(env: VecEnv | None) -> VecEnv:
    if env is None:
        raise ValueError("The model has no env to learn from: pass `env` to load(), or call set_env().")
    return env


def configure_replay(replay: Replay, config: DQNConfig, beta: float, encoder: InputEncoder) -> None:
    values = {attribute: getattr(config, name) for attribute, name in BUFFER_SETTINGS.items()}
    replay.configure(beta=beta, accelerate=config.accelerate, encoder=encoder, **values)


def read_buffer_settings(replay: Replay, config: DQNConfig) -> dict[str, Any]:
    """Return the settings that an assigned buffer changes: its capacity, and those that have their default values."""
    values = {name: getattr(replay, attribute, None) for attribute, name in BUFFER_SETTINGS.items()}
    changes = {name: value for name, value in values.items() if value is not None and config.is_default(name)}
    buffer = unwrap_buffer(replay)
    max_capacity = getattr(buffer, "max_capacity", 0)
    if max_capacity and config.buffer_size < config.max_buffer_size:  # both are set to grow
        return changes
    capacity = max(buffer.buffer_size * buffer.n_envs, max_capacity)
    return changes | dict(buffer_size=capacity, max_buffer_size=capacity)


def compute_capacity(config: DQNConfig, lifetime_timesteps: int) -> int:
    if not config.gradient_steps:  # the model only collects data
        return config.max_buffer_size
    capacity = config.buffer_size
    while capacity < lifetime_timesteps * MIN_LIFETIME_FRACTION:
        capacity *= 2
    return min(capacity, config.max_buffer_size)


def update_capacity(replay: Replay, config: DQNConfig, lifetime_timesteps: int, columns: Collection[str]) -> None:
    """Raise the capacity of a growing buffer. It allocates rows as they are needed."""
    if config.buffer_size == config.max_buffer_size or not isinstance(replay, PrioritizedReplayBuffer):
        return
    capacity = compute_capacity(config, lifetime_timesteps)
    if not replay.n_stored:
        replay.resize(1)
        replay.max_capacity = capacity
        return
    current_capacity = max(replay.buffer_size * replay.n_envs, replay.max_capacity)
    if _would_lose_terminations(replay, current_capacity, config.train_freq.frequency * replay.n_envs):
        capacity = max(capacity, min(2 * current_capacity, config.max_buffer_size))
    if capacity // replay.n_envs > current_capacity // replay.n_envs:
        allocated_size = replay.buffer_size * replay.n_envs
        previous_capacity = replay.max_capacity
        replay.max_capacity = capacity
        try:
            replay.prepare(capacity, columns)
        except MemoryError:
            replay.resize(allocated_size)
            replay.max_capacity = previous_capacity
            warnings.warn(f"The replay buffer stops growing, as {capacity:,} transitions do not fit in memory.", stacklevel=1)


def _would_lose_terminations(replay: PrioritizedReplayBuffer, capacity: int, rollout_steps: int) -> bool:
    """Whether one of the latest ``MIN_TERMINATIONS`` terminations may be overwritten before the next fit."""
    margin = compute_fit_interval(capacity) + rollout_steps
    indices = np.flatnonzero(replay.dones[: replay.size()] > replay.timeouts[: replay.size()])
    n_retained = np.count_nonzero(replay.ages(indices) < capacity - margin)
    return int(n_retained) < min(len(indices), MIN_TERMINATIONS)


def apply_buffer_size(replay: Replay, config: DQNConfig, lifetime_timesteps: int) -> None:
    """Apply an assigned ``buffer_size`` or ``max_buffer_size``, and keep the most recent transitions that fit."""
    if not isinstance(replay, PrioritizedReplayBuffer):
        name = type(replay.buffer).__name__
        warnings.warn(f"Assigning `buffer_size` does not change the {name}: pass it to the constructor.", stacklevel=4)
    elif config.buffer_size == config.max_buffer_size:
        replay.max_capacity = 0
        replay.resize(config.buffer_size)
    else:
        replay.max_capacity = compute_capacity(config, lifetime_timesteps)
        replay.resize(min(replay.buffer_size * replay.n_envs, config.max_buffer_size))
