"""``VecNormalize``'s transform of sampled transitions, for the kernel that runs all updates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.jit import subroutine
from sb3_dueling.replay.n_step import RETURNS, WINDOW_REWARDS
from sb3_dueling.spaces import Key, split_parts

# The methods that kernels replace.
_NORMALIZER_METHODS = ("step", "step_wait", "_update_reward", "normalize_obs", "_normalize_obs", "normalize_reward")
_STATISTICS_METHODS = ("update", "update_from_moments")


class Normalization(NamedTuple):
    """A standard deviation of 0 marks values that pass unchanged."""

    feature_means: np.ndarray  # for each row of a workspace; empty without ``norm_obs``
    feature_stds: np.ndarray
    clip_obs: float
    reward_std: float
    clip_reward: float


NO_NORMALIZATION = Normalization(np.zeros(0), np.zeros(0), 0.0, 0.0, 0.0)


def is_plain_normalizer(env: VecNormalize) -> bool:
    """Whether ``env`` and its statistics run SB3's own code, with scalar options."""
    scalars = [env.clip_obs, env.clip_reward, env.epsilon, np.asarray(env.ret_rms.var)[()]]
    statistics_by_key: dict[Key, RunningMeanStd] = split_parts(env.obs_rms) if env.norm_obs else {}
    for statistics in (env.ret_rms, *statistics_by_key.values()):
        if not _has_sb3_methods(statistics, _STATISTICS_METHODS):
            return False
        scalars.append(statistics.count)
    return _has_sb3_methods(env, _NORMALIZER_METHODS) and all(isinstance(value, (int, float)) for value in scalars)


def _has_sb3_methods(owner: object, names: Sequence[str]) -> bool:
    """A function's globals reveal an override in a subclass, in the class or in the instance, even under ``wraps``."""
    for name in names:
        method_globals = getattr(getattr(owner, name), "__globals__", {})
        if not method_globals.get("__name__", "").startswith("stable_baselines3."):
            return False
    return True


def read_normalization(env: VecNormalize | None, feature_rows: dict[Key, slice], n_features: int) -> Normalization | None:
    """Return the current statistics, or None if the transform has been customized."""
    if env is None:
        return NO_NORMALIZATION
    if not is_plain_normalizer(env):
        return None
    means = np.zeros(n_features if env.norm_obs else 0)
    stds = np.zeros(len(means))
    if env.norm_obs:
        keys: Sequence[Key] = (env.norm_obs_keys or []) if isinstance(env.obs_rms, dict) else [None]
        for key in keys:
            statistics: Any = env.obs_rms if key is None else env.obs_rms[key]  # type: ignore[index]
            means[feature_rows[key]] = np.ravel(statistics.mean)
            stds[feature_rows[key]] = np.sqrt(statistics.var + env.epsilon).ravel()
    reward_std = math.sqrt(env.ret_rms.var + env.epsilon) if env.norm_reward else 0.0
    return Normalization(means, stds, float(env.clip_obs), reward_std, float(env.clip_reward))


@subroutine
def normalize_value(value: float, mean: float, std: float, limit: float) -> np.float32:
    normalized = (value - mean) / std
    return np.float32(-limit if normalized < -limit else limit if normalized > limit else normalized)


@subroutine
def normalize_returns(normalization: Normalization, gamma: float, windows: np.ndarray) -> None:
    """Recompute the returns among the outputs of ``compute_n_step_returns`` from the normalized rewards."""
    for item in range(windows.shape[1] if normalization.reward_std else 0):
        total = 0.0
        for row in range(len(windows) - 1, WINDOW_REWARDS - 1, -1):
            reward = normalize_value(np.float64(windows[row, item]), 0.0, normalization.reward_std, normalization.clip_reward)
            total = reward + gamma * total
        windows[RETURNS, item] = total
