"""An SB3 adapter for Gymnasium's vector envs, and the patches that ``learn()`` applies to any VecEnv."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_dueling.batch import map_arrays
from sb3_dueling.nesting import flatten_observation, flatten_space
from sb3_dueling.spaces import get_subspaces

TIME_LIMIT = "TimeLimit.truncated"
FINAL_MASK = "terminal_action_mask"  # the info key for the mask of a truncated episode's final state
_IMMUTABLE_TYPES = {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}
_REWARD_WRAPPERS = (gym.RewardWrapper, gym.wrappers.NormalizeReward, VectorRewardWrapper, gym.wrappers.vector.NormalizeReward)
_ALE_SCORE_OPTIONS = dict(reward_clipping=True, episodic_life=False, life_loss_info=False)  # with their defaults

type DtypesByKey = dict[str | None, np.dtype]  # the key is None unless the space is a Dict


def unwrap_vec_env(env: Any) -> Any:
    """Unlike ``env.unwrapped``, this also works where a wrapper adapts a vector env that is not SB3's."""
    return unwrap_vec_env(env.venv) if isinstance(env, VecEnvWrapper) else env


def get_reset_infos(env: VecEnv) -> list[dict]:
    """Return each env's info from its latest reset. Every reset creates a new dict."""
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        env = env.venv
    infos = list(vars(env).get("reset_infos", ()))
    if infos and isinstance(infos[0], list):  # SuperSuit's worker processes each return (index, info) pairs
        return [info for pairs in infos for _, info in pairs]
    return infos


def seed_env(env: VecEnv, seed: int) -> None:
    if isinstance(inner := unwrap_vec_env(env), VectorEnv):  # SuperSuit's has no seed()
        inner.reset(seed=seed)
    else:
        env.seed(seed)


def call_in_each_env[Result](env: VecEnv, function: Callable[[gym.Env], Result]) -> list[Result]:
    """Pass each Gymnasium env to ``function``, in its own process. A natively vectorized env has none."""
    vector_env = unwrap_vec_env(env)
    vector_env = vector_env.env.unwrapped if isinstance(vector_env, GymnasiumVecEnv) else vector_env
    if isinstance(vector_env, DummyVecEnv | SyncVectorEnv):
        return [function(sub_env) for sub_env in vector_env.envs]
    if isinstance(vector_env, SubprocVecEnv | AsyncVectorEnv):
        # The worker protocol can only call methods of the env, so the function is installed as one.
        call = vector_env.env_method if isinstance(vector_env, SubprocVecEnv) else vector_env.call
        vector_env.set_attr(_install_method.__name__, _install_method)
        call(_install_method.__name__, function)
        return list(call(function.__name__))
    return []


def list_layers(env: Any) -> list[Any]:
    """Return ``env`` and everything that it wraps, from the outside in. This does not descend into sub-envs."""
    if isinstance(env, VecEnvWrapper):
        return [env, *list_layers(env.venv)]
    if isinstance(env, GymnasiumVecEnv | VectorWrapper | gym.Wrapper):
        return [env, *list_layers(env.env)]
    return [env]


def _has_reward_wrapper(env: gym.Env | VectorEnv) -> bool:
    return any(isinstance(layer, _REWARD_WRAPPERS) for layer in list_layers(env))


def _install_method(function: Callable) -> None:
    """Add ``function`` to ``gym.Env``. This runs only in worker processes."""
    setattr(gym.Env, function.__name__, function)


@contextmanager
def patch_vec_env(env: VecEnv) -> Iterator[None]:
    """Temporarily patch ``env`` to step faster, report truncations, and reject observations that a cast would change."""
    inner = unwrap_vec_env(env)
    with ExitStack() as exit_stack:

        def patch_method(owner: object, name: str, function: Callable, *args: object) -> None:
            attributes = vars(owner)
            if name in attributes:
                exit_stack.callback(attributes.__setitem__, name, attributes[name])
            else:
                exit_stack.callback(attributes.pop, name)
            attributes[name] = partial(function, *args)

        if isinstance(inner, DummyVecEnv):
            if dtypes := _get_integer_dtypes(inner.observation_space):  # it casts before any wrapper can see the values
                patch_method(inner, "_save_obs", _save_checked, inner._save_obs, dtypes)
            is_plain = type(inner) is DummyVecEnv and "step_wait" not in vars(inner)
            if is_plain and not isinstance(inner.observation_space, spaces.Tuple):
                patch_method(inner, "step_wait", _step_dummy, inner)
        elif isinstance(inner, VectorEnv) and hasattr(inner, "step_wait"):
            patch_method(inner, "step_wait", _step_supersuit, inner.step_wait)
        for layer in _get_unnormalized_layers(env):
            if dtypes := _get_integer_dtypes(layer.observation_space):  # the next wrapper or the buffer would cast
                patch_method(layer, "reset", _reset_checked, layer.reset, dtypes)
                patch_method(layer, "step_wait", _step_checked, layer.step_wait, dtypes)
            if isinstance(layer, VecFrameStack) and isinstance(inner, GymnasiumVecEnv) and inner.resets_in_own_step:
                raise ValueError(
                    "With autoreset_mode=NEXT_STEP, VecFrameStack would begin each episode with a frame of the previous one. "
                    "Create the env with `autoreset_mode=AutoresetMode.SAME_STEP`, or stack with FrameStackObservation."
                )
        yield


def _get_unnormalized_layers(env: Any) -> list[VecEnv]:
    """Return the env and its wrappers below any ``VecNormalize``, which returns floats regardless of its space."""
    layers: list[VecEnv] = []
    while isinstance(env, VecEnv):
        layers = [] if isinstance(env, VecNormalize) else [*layers, env]
        env = env.venv if isinstance(env, VecEnvWrapper) else None
    return layers


def _get_integer_dtypes(space: spaces.Space) -> DtypesByKey:
    """Return the dtypes of the integer and boolean subspaces."""
    parts = get_subspaces(space)
    return {key: part.dtype for key, part in parts.items() if part.dtype is not None and part.dtype.kind in "iub"}


def _cast_losslessly(observation: Any, dtypes: DtypesByKey) -> Any:
    """Cast an observation or a batch to ``dtypes``, and raise if that changes a value."""
    for key, dtype in dtypes.items():
        values = np.asarray(observation if key is None else observation[key])
        if values.dtype != dtype:
            with np.errstate(invalid="ignore"):
                cast = values.astype(dtype)
            if np.count_nonzero(changed := cast != values):
                raise ValueError(
                    f"The env returned {values[changed][0]} in an observation{'' if key is None else f' (key {key!r})'}, but "
                    f"its space has dtype {dtype}, which casts it to {cast[changed][0]}. Declare the space as a Box "
                    "with `dtype=np.float32`, or round and clip the values in the env."
                )
            observation = cast if key is None else {**observation, key: cast}
    return observation


def _save_checked(save: Callable, dtypes: DtypesByKey, index: int, observation: Any) -> None:
    save(index, _cast_losslessly(observation, dtypes))


def _reset_checked(reset: Callable, dtypes: DtypesByKey, *args: Any, **kwargs: Any) -> Any:
    observations = reset(*args, **kwargs)
    _cast_losslessly(observations, dtypes)
    return observations


def _step_checked(step_wait: Callable, dtypes: DtypesByKey) -> VecEnvStepReturn:
    observations, _, dones, infos = result = step_wait()
    _cast_losslessly(observations, dtypes)
    for index in dones.nonzero()[0].tolist():
        if (final_observation := infos[index].get("terminal_observation")) is not None:
            _cast_losslessly(final_observation, dtypes)
    return result


def _install_observation_check(env: gym.Env) -> None:
    """Gymnasium's vector envs cast observations, so the check must run inside each sub-env."""
    if getattr(env.reset, "func", None) is not _call_checked:
        for name in ("reset", "step"):
            setattr(env, name, partial(_call_checked, getattr(env, name), _get_integer_dtypes(env.observation_space)))


def _call_checked(method: Callable, dtypes: DtypesByKey, *args: Any, **kwargs: Any) -> tuple:
    observation, *others = method(*args, **kwargs)
    return _cast_losslessly(observation, dtypes), *others


def _step_supersuit(step_wait: Callable) -> tuple:
    """Record truncations in the infos, since SuperSuit's VecEnv merges them with terminations into ``dones``."""
    result = step_wait()
    if len(result) != 5 or not isinstance(result[4], list):
        return result
    observations, rewards, terminated, truncated, infos = result
    terminated = np.asarray(terminated, bool)
    truncated = np.asarray(truncated, bool)
    infos = [{TIME_LIMIT: flag, **info} for info, flag in zip(infos, (truncated & ~terminated).tolist(), strict=True)]
    return observations, rewards, terminated, truncated, infos


def _step_dummy(venv: DummyVecEnv) -> VecEnvStepReturn:
    """``DummyVecEnv.step_wait`` without its ``deepcopy`` calls, which take as long as a step of CartPole."""
    observations: Any = venv.buf_obs.get(None, venv.buf_obs)  # type: ignore[call-overload]
    is_float_array = observations is not venv.buf_obs and observations.dtype.kind == "f"
    rewards = np.empty(venv.num_envs, np.float32)
    dones = np.zeros(venv.num_envs, bool)
    infos = []
    for index, env in enumerate(venv.envs):
        observation, rewards[index], terminated, truncated, info = env.step(venv.actions[index])
        info = _copy_info(info) if info else {}
        info[TIME_LIMIT] = truncated and not terminated
        if terminated or truncated:
            dones[index] = True
            info["terminal_observation"] = map_arrays(_copy_value, observation)
            observation, venv.reset_infos[index] = env.reset()
        if is_float_array:
            observations[index] = observation
        else:
            venv._save_obs(index, observation)
        infos.append(info)
    venv.buf_rews = rewards
    venv.buf_dones = dones
    venv.buf_infos = infos
    return observations.copy() if is_float_array else map_arrays(np.ndarray.copy, observations), rewards, dones, infos


def _copy_info(info: dict) -> dict:
    return {key: value if type(value) in _IMMUTABLE_TYPES else _copy_value(value) for key, value in info.items()}


def _copy_value(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    return _copy_info(value) if type(value) is dict else deepcopy(value)


class GymnasiumVecEnv(VecEnv):
    """
    A ``gymnasium.vector.VectorEnv`` as an SB3 ``VecEnv`` that records episode statistics like a ``Monitor``.

    In Gymnasium's default autoreset mode, an env spends the step after an episode's end on its reset, and ignores the
    action. That cannot be hidden, as the other envs keep stepping. ``only_reset`` marks such envs after each step.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not hasattr(env, "single_observation_space"):
            raise ValueError(
                f"{env} has no `single_observation_space`. If it is SuperSuit's, pass `base_class='stable_baselines3'`."
            )
        self.env = env.env if isinstance(env, DictInfoToList) else env
        # Some envs share one metadata dict between instances of different modes.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.autoreset_mode = AutoresetMode(mode)
        self.resets_in_own_step = self.autoreset_mode is AutoresetMode.NEXT_STEP
        super().__init__(env.num_envs, flatten_space(env.single_observation_space), env.single_action_space)
        self._is_flattened = self.observation_space is not env.single_observation_space
        self.record_final_masks = False
        self.only_reset = self.resets_next = np.zeros(env.num_envs, bool)
        self._returns = np.zeros(env.num_envs)
        self._lengths = np.zeros(env.num_envs, np.int64)
        self._start_time = time.time()
        # An inner Monitor or RecordEpisodeStatistics takes precedence: it reports complete games, not single lives.
        has_recorder = self.has_attr("_stats_key") and self.get_attr("_stats_key")[0] == "episode"
        # The vector RecordEpisodeStatistics miscounts after a partial reset, and with SAME_STEP in older Gymnasium versions.
        self._corrects_episodes = not self.resets_in_own_step and self._find_attribute_owner("_stats_key") is not None
        self._reports_episodes = not (has_recorder or self.has_attr("get_episode_rewards"))
        if _get_integer_dtypes(env.unwrapped.single_observation_space):
            call_in_each_env(self, _install_observation_check)

    def reset(self) -> Any:
        options: dict[str, Any] = {"options": self._options[0]} if self._options[0] else {}
        if self._seeds[0] is not None:
            options["seed"] = int(self._seeds[0]) % (2**31 - self.num_envs)  # native envs add each rank to an int32
        observations, infos = self.env.reset(**options)
        if "env_id" in infos and np.size(infos["env_id"]) < self.num_envs:
            raise ValueError(
                f"The vector env has batch_size={np.size(infos['env_id'])}, below num_envs={self.num_envs}: omit `batch_size`."
            )
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._unbatch_infos(infos, {})
        # Without shared memory, the workers of an AsyncVectorEnv still perform a pending reset.
        if not isinstance(self.env.unwrapped, AsyncVectorEnv) or self.env.unwrapped.shared_memory:
            self.resets_next = np.zeros(self.num_envs, bool)
        self._returns[:] = self._lengths[:] = 0
        return self._copy_observations(observations)

    def _copy_observations(self, observations: Any) -> Any:
        """The env may reuse its arrays."""
        if self._is_flattened:
            observations = flatten_observation(observations, get_subspaces(self.observation_space))
        return map_arrays(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, batched_infos = self.env.step(self._actions)
        observations = self._copy_observations(observations)
        dones = np.logical_or(terminated, truncated)
        infos = self._unbatch_infos(batched_infos, {TIME_LIMIT: False})
        self.only_reset = self.resets_next
        rewards = np.where(self.only_reset, 0, rewards)
        self._returns += rewards
        self._lengths += ~self.only_reset
        if self.resets_in_own_step:
            self.resets_next = dones.copy()
        if np.count_nonzero(dones):
            final_observations = (
                batched_infos.get("final_obs") if self.autoreset_mode is AutoresetMode.SAME_STEP else observations
            )
            self._end_episodes(dones.nonzero()[0], np.asarray(terminated), final_observations, infos)
            if self.autoreset_mode is AutoresetMode.DISABLED:
                reset_observations, batched_infos = self.env.reset(options={"reset_mask": dones.copy()})
                candidates = zip(self._unbatch_infos(batched_infos, {}), self.reset_infos, dones, strict=True)
                self.reset_infos = [new if done else old for new, old, done in candidates]
                reset_observations = self._copy_observations(reset_observations)
                map_arrays(lambda old, new: old.__setitem__(dones, new[dones]), observations, reset_observations)
        return observations, rewards.astype(np.float32), dones, infos

    def _end_episodes(self, ended: np.ndarray, terminated: np.ndarray, final_observations: Any, infos: list[dict]) -> None:
        if final_observations is None:
            raise ValueError("With autoreset_mode=SAME_STEP, the vector env's infos must contain `final_obs`.")
        has_masks = self.record_final_masks and self.autoreset_mode is not AutoresetMode.SAME_STEP
        final_masks = self.env_method("action_masks") if has_masks and not terminated[ended].all() else None
        elapsed_seconds = round(time.time() - self._start_time, 6)
        for index in ended.tolist():
            info = infos[index]
            final_info = info.pop("final_info", ())
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                self.reset_infos[index] = info.copy()
            info.update(final_info)
            info["terminal_observation"] = self._copy_observations(map_arrays(itemgetter(index), final_observations))
            info[TIME_LIMIT] = not terminated[index]
            is_miscounted = self._corrects_episodes and info.get("episode", {}).get("l") != self._lengths[index]
            if is_miscounted or (self._reports_episodes and "episode" not in info):
                info["episode"] = {"r": self._returns.item(index), "l": self._lengths.item(index), "t": elapsed_seconds}
            if final_masks is not None:
                info[FINAL_MASK] = deepcopy(final_masks[index])
        self._returns[ended] = self._lengths[ended] = 0

    def _unbatch_infos(self, batched_infos: dict[str, Any], defaults: dict[str, Any]) -> list[dict]:
        """Return one info per env. Gymnasium stores an array under each key, and its validity mask under ``_key``."""
        infos: list[dict] = list(map(dict.copy, repeat(defaults, self.num_envs)))
        for key, values in batched_infos.items():
            if key == "final_obs" or (str(key).startswith("_") and key[1:] in batched_infos):
                continue
            if isinstance(values, dict):
                values = self._unbatch_infos(values, {})
            elif isinstance(values, np.ndarray) and values.ndim < 2:
                values = values.tolist()  # much faster to index
            if not isinstance(values, list | tuple | np.ndarray) or len(values) != self.num_envs:
                values = [values] * self.num_envs
            for index in (
                np.flatnonzero(batched_infos[f"_{key}"]).tolist() if f"_{key}" in batched_infos else range(self.num_envs)
            ):
                infos[index][key] = values[index]
        return infos

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env.render()  # type: ignore[return-value]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Count as a ``Monitor`` only if the statistics are the game's, so that SB3's evaluation warns otherwise."""
        is_wrapped = wrapper_class is Monitor and self._reports_raw_scores()
        return [is_wrapped for _ in self._get_indices(indices)]

    def _reports_raw_scores(self) -> bool:
        inner = self.env.unwrapped
        if hasattr(inner, "ale"):  # ALE's native env clips in C++, and only a spec records its arguments
            arguments = inner.spec.kwargs if inner.spec else {}
            return not any(arguments.get(name, default) for name, default in _ALE_SCORE_OPTIONS.items())
        if not self._reports_episodes:
            return True
        # The attributes are checked first, since a call makes each worker import this package.
        may_have_wrapper = self.has_attr("reward") or self.has_attr("return_rms")
        return not (_has_reward_wrapper(self.env) or (may_have_wrapper and any(call_in_each_env(self, _has_reward_wrapper))))

    def _find_attribute_owner(self, name: str) -> Any:
        """Return the outermost vector wrapper or env that has the attribute ``name``, or None."""
        env: Any = self.env
        while not hasattr(env, name) and env is not env.unwrapped:
            env = env.env
        return env if hasattr(env, name) else None

    def has_attr(self, attr_name: str) -> bool:
        inner: Any = self.env.unwrapped
        # A missing attribute would terminate the workers of an AsyncVectorEnv.
        return self._find_attribute_owner(attr_name) is not None or (
            hasattr(inner, "call") and all(inner.call("has_wrapper_attr", attr_name))
        )

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if (owner := self._find_attribute_owner(attr_name)) is not None:
            return [getattr(owner, attr_name) for _ in self._get_indices(indices)]
        if not self.has_attr(attr_name):
            raise AttributeError(f"{self.env} has no attribute {attr_name!r}.")
        values = self.env_method("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if (owner := self._find_attribute_owner(attr_name)) is not None and indices is None:
            setattr(owner, attr_name, value)
        else:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        """Call the vector env's own method, which returns a batch, or else that of each sub-env."""
        if indices is not None and len(list(self._get_indices(indices))) < self.num_envs:
            raise ValueError(f"indices={indices} is not supported: a Gymnasium vector env cannot address single envs.")
        if (owner := self._find_attribute_owner(method_name)) is not None:
            return getattr(owner, method_name)(*args, **kwargs)
        return list(self.env.unwrapped.call(method_name, *args, **kwargs))  # type: ignore[attr-defined]
