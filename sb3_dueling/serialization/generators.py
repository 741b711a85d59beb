"""The state of every random generator that a run uses, except the actor's."""

import random
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.vec_envs import GymnasiumVecEnv, unwrap_vec_env


def get_state(model: DuelingDoubleDQN) -> dict[str, Any]:
    env_generators: list[np.random.Generator] = []
    with suppress(OSError, EOFError, gym.error.Error):  # the signal that ends a run may have killed the worker processes
        env_generators = _get_env_generators(_get_base_env(model))
    return dict(
        python=random.getstate(),
        numpy=np.random.get_state(),
        torch=th.get_rng_state().numpy(),
        cuda=th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        action_space=model.action_space.np_random.bit_generator.state,
        envs=env_generators,  # without these, a resumed run would repeat its first episodes
    )


def set_state(model: DuelingDoubleDQN, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.tensor(state["torch"]))
    if state["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(th.tensor(state["cuda"]), model.device)
    model.action_space.np_random.bit_generator.state = state["action_space"]
    _set_env_generators(_get_base_env(model), state["envs"])


def _get_base_env(model: DuelingDoubleDQN) -> VecEnv | VectorEnv:
    env = unwrap_vec_env(model.env)
    return env.env.unwrapped if isinstance(env, GymnasiumVecEnv) else env


def _get_env_generators(base_env: VecEnv | VectorEnv) -> list[np.random.Generator]:
    """Return one generator per env, or the single generator of a natively vectorized env."""
    if isinstance(base_env, DummyVecEnv | SubprocVecEnv | SyncVectorEnv | AsyncVectorEnv):
        return list(base_env.get_attr("np_random"))
    generator = getattr(base_env, "np_random", None)
    return [generator] if isinstance(generator, np.random.Generator) else []


def _set_env_generators(base_env: VecEnv | VectorEnv, generators: list[np.random.Generator]) -> None:
    if not generators or len(generators) != len(_get_env_generators(base_env)):  # none saved, or another type of env
        return
    if isinstance(base_env, DummyVecEnv | SubprocVecEnv):
        for index, generator in enumerate(generators):
            base_env.set_attr("np_random", generator, index)
    elif isinstance(base_env, SyncVectorEnv | AsyncVectorEnv):
        base_env.set_attr("np_random", generators)
    else:
        _get_env_generators(base_env)[0].bit_generator.state = generators[0].bit_generator.state
