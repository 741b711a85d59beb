"""``VecNormalize.step`` in Numba. SB3's NumPy calls take several times as long as the step of a small env."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_dueling.jit import IS_JIT_DISABLED, exact_kernel
from sb3_dueling.learners.numba.vec_normalize import is_plain_normalizer, normalize_value
from sb3_dueling.masks import VecMaskedObservations
from sb3_dueling.spaces import Key, get_part, split_parts


def step_normalized(env: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    """``env.step(actions)``. The kernels run for a ``VecNormalize`` that is outermost, or inside the zoo's mask wrapper."""
    has_mask_wrapper = type(env) is VecMaskedObservations and vars(env).keys().isdisjoint(("step", "step_wait"))
    normalizer = env.venv if has_mask_wrapper else env  # type: ignore[attr-defined]
    if IS_JIT_DISABLED or not (isinstance(normalizer, VecNormalize) and is_plain_normalizer(normalizer)):
        return env.step(actions)
    env.step_async(actions)
    step_result = _wait_for_step(normalizer)
    return env.attach_masks(step_result) if isinstance(env, VecMaskedObservations) else step_result


def _wait_for_step(env: VecNormalize) -> VecEnvStepReturn:
    observations: Any
    observations, rewards, dones, infos = env.venv.step_wait()
    env.old_obs = observations
    env.old_reward = rewards

    if env.training and env.norm_obs:
        statistics_by_key: dict[Key, RunningMeanStd] = split_parts(env.obs_rms)
        for key, statistics in statistics_by_key.items():
            _update_statistics(statistics, get_part(observations, key))
    if not env.norm_obs:
        observations = env.normalize_obs(observations)  # a copy
    elif isinstance(env.obs_rms, dict):
        observations = {
            key: _normalize_part(env, env.obs_rms[key], part) if key in (env.norm_obs_keys or ()) else part.copy()
            for key, part in observations.items()
        }
    else:
        observations = _normalize_part(env, env.obs_rms, observations)

    if env.training:
        env.returns = env.returns * env.gamma + rewards
        _update_statistics(env.ret_rms, env.returns)
    if env.norm_reward:
        rewards = _normalize_values(rewards, 0.0, env.ret_rms.var, env.epsilon, env.clip_reward)

    for index in dones.nonzero()[0].tolist():
        env.returns[index] = 0
        if "terminal_observation" in infos[index]:
            infos[index]["terminal_observation"] = env.normalize_obs(infos[index]["terminal_observation"])
    return observations, rewards.astype(np.float32), dones, infos


def _normalize_part(env: VecNormalize, statistics: RunningMeanStd, observations: np.ndarray) -> np.ndarray:
    return _normalize_values(observations, statistics.mean, statistics.var, env.epsilon, env.clip_obs)


def _update_statistics(statistics: RunningMeanStd, samples: np.ndarray) -> None:
    """``statistics.update(samples)``. As in SB3, it assigns new arrays, since a script may hold the previous ones."""
    moments = _stack_moments(statistics.mean, statistics.var, samples)
    _add_samples(_to_matrix(samples), float(statistics.count), moments.reshape(2, -1))
    statistics.mean = moments[0]
    statistics.var = moments[1]
    statistics.count += len(samples)


def _normalize_values(values: np.ndarray, mean: ArrayLike, variance: ArrayLike, epsilon: float, limit: float) -> np.ndarray:
    moments = _stack_moments(mean, variance, values).reshape(2, -1)
    matrix = _to_matrix(values)
    _normalize_columns(matrix, moments, float(epsilon), float(limit))
    return matrix.astype(np.float32).reshape(values.shape)


def _to_matrix(values: np.ndarray) -> np.ndarray:
    """Return a copy with one dtype and layout, so that each kernel is compiled once."""
    return values.astype(np.float64, "C").reshape(len(values), -1)


def _stack_moments(mean: ArrayLike, variance: ArrayLike, samples: np.ndarray) -> np.ndarray:
    moments = np.empty((2, *samples.shape[1:]))
    moments[0] = mean
    moments[1] = variance
    return moments


@exact_kernel
def _add_samples(samples: np.ndarray, count: float, moments: np.ndarray) -> None:
    """Add the rows of ``samples`` to the ``moments`` of ``count`` earlier ones, by Welford's algorithm."""
    for row in range(len(samples)):
        weight = 1 / (count + 1)
        for column in range(samples.shape[1]):
            delta = samples[row, column] - moments[0, column]
            moments[0, column] += weight * delta
            moments[1, column] = weight * count * (moments[1, column] + weight * delta * delta)
        count += 1


@exact_kernel
def _normalize_columns(values: np.ndarray, moments: np.ndarray, epsilon: float, limit: float) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            std = np.sqrt(moments[1, column] + epsilon)
            values[row, column] = normalize_value(values[row, column], moments[0, column], std, limit)
