"""Presents ``Tuple`` and nested ``Dict`` observations as a flat ``Dict``, whose keys are paths such as ``"arm/0"``."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, overload

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, dummy_vec_env, subproc_vec_env, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dueling.spaces import check_observation_space, get_subspaces

SEPARATOR = "/"  # a module's name cannot contain a dot
_CONTAINER_SPACES = spaces.Dict, spaces.Tuple


def list_children(container: Iterable) -> Iterable[tuple[str | int, Any]]:
    """``container`` is a Dict or a Tuple space, or an observation of one."""
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_nested(space: object) -> bool:
    """Return whether ``space`` is a container of containers, which SB3's VecEnvs do not support."""
    return isinstance(space, _CONTAINER_SPACES) and any(
        isinstance(child, _CONTAINER_SPACES) for _, child in list_children(space)
    )


def needs_flattening(space: object) -> bool:
    return isinstance(space, spaces.Tuple) or is_nested(space)


def is_tuple(space: object) -> bool:
    """Return whether ``space`` is a ``Tuple``, or the result of flattening a nested one."""
    if not isinstance(space, spaces.Dict):
        return isinstance(space, spaces.Tuple)
    paths = [str(key).split(SEPARATOR) for key in space.spaces]
    return all(path[0].isdigit() for path in paths) and any(len(path) > 1 for path in paths)


def _list_leaf_spaces(space: spaces.Dict | spaces.Tuple, prefix: str = "") -> Iterator[tuple[str, spaces.Space]]:
    for name, child in list_children(space):
        if isinstance(child, _CONTAINER_SPACES):
            yield from _list_leaf_spaces(child, f"{prefix}{name}{SEPARATOR}")
        else:
            yield f"{prefix}{name}", child


def flatten_space(space: spaces.Space) -> spaces.Space:
    """Return a flat ``Dict`` for a space that ``needs_flattening``, and any other space unchanged."""
    if not isinstance(space, _CONTAINER_SPACES) or not needs_flattening(space):
        return space
    leaves = list(_list_leaf_spaces(space))
    if len(dict(leaves)) < len(leaves):
        raise ValueError(f"Two subspaces of observation_space={space} have the same path: use no {SEPARATOR!r} in its keys.")
    return spaces.Dict(leaves)


def flatten_observation(observation: Iterable, keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """
    Return the parts of an observation, or of a batch, by their paths. A flat one is unchanged.

    :param keys: The keys of the flat space. They distinguish a nested sequence from an array, and are not validated.
    """
    parts: dict[str, Any] = {}
    for name, child in list_children(observation):
        path = f"{prefix}{name}"
        if path not in keys and np.iterable(child) and any(key.startswith(path + SEPARATOR) for key in keys):
            parts |= flatten_observation(child, keys, path + SEPARATOR)
        else:
            parts[path] = child
    return parts


def match_flat_space[Raw](observation: Raw, space: spaces.Space) -> Raw | dict[str, Any]:
    """Flatten ``observation`` if that gives it the keys of ``space``. Return any other unchanged."""
    if not (isinstance(observation, tuple | Mapping) and isinstance(space, spaces.Dict)):
        return observation
    keys = space.spaces.keys()
    if isinstance(observation, Mapping) and observation.keys() == keys:
        return observation
    parts = flatten_observation(observation, keys)
    is_match = parts.keys() == keys and not any(isinstance(part, Mapping) for part in parts.values())
    return parts if is_match else observation


class FlatDictObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Converts a ``Tuple`` or a nested ``Dict`` to a flat ``Dict``, as the model does. ``VecNormalize`` needs one."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        self.observation_space = flatten_space(env.observation_space)
        self._flat_keys = list(self.observation_space.keys())  # type: ignore[attr-defined]

    def observation(self, observation: Iterable) -> dict[str, Any]:
        return flatten_observation(observation, self._flat_keys)


class VecFlatDictObservation(VecEnvWrapper):
    """``FlatDictObservation`` for a VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError(
                f"VecNormalize does not support observation_space={venv.observation_space}. "
                "Wrap each env in sb3_dueling.nesting.FlatDictObservation first."
            )
        super().__init__(venv, flatten_space(venv.observation_space))
        self._flat_keys = list(self.observation_space.keys())  # type: ignore[attr-defined]

    def reset(self) -> VecEnvObs:
        return flatten_observation(self.venv.reset(), self._flat_keys)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = flatten_observation(info["terminal_observation"], self._flat_keys)
        return flatten_observation(observations, self._flat_keys), rewards, dones, infos


@overload
def flatten_env(env: VecEnv) -> VecEnv: ...


@overload
def flatten_env[Env](env: Env) -> Env | FlatDictObservation: ...


def flatten_env(env: object) -> object:
    """Validate the space of a Gymnasium env or a VecEnv, and wrap it if the space ``needs_flattening``."""
    if not isinstance(env, gym.Env | VecEnv):
        return env
    check_observation_space(flatten_space(env.observation_space))  # a VecEnv would fail with an obscure error
    if not needs_flattening(env.observation_space):
        return env
    return VecFlatDictObservation(env) if isinstance(env, VecEnv) else FlatDictObservation(env)


def patch_sb3_vec_envs() -> None:
    """
    Let SB3's VecEnvs take nested spaces, for which they fail otherwise. Spaces that they support are not affected.
    ``evaluate_policy``, ``EvalCallback``, ``make_vec_env`` and the zoo create them before any model is involved.
    """
    patch_env = vars(dummy_vec_env)["_patch_env"]
    stack_observations = vars(subproc_vec_env)["_stack_obs"]

    @wraps(patch_env)
    def patch_nested_env(env: gym.Env) -> gym.Env:
        env = patch_env(env)
        space = flatten_space(env.observation_space)
        if any(subspace.shape is None for subspace in get_subspaces(space).values()):  # DummyVecEnv could not allocate it
            check_observation_space(space)
        return FlatDictObservation(env) if is_nested(env.observation_space) else env

    @wraps(stack_observations)
    def stack_nested_observations(observations: Sequence[VecEnvObs], space: spaces.Space) -> object:
        if is_nested(space):
            arrays = create_empty_array(space, len(observations))
            assert arrays is not None
            return concatenate(space, observations, arrays)
        return stack_observations(observations, space)

    vars(dummy_vec_env)["_patch_env"] = patch_nested_env
    vars(subproc_vec_env)["_stack_obs"] = stack_nested_observations
