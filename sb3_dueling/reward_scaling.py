"""Statistics of the stored rewards: their scale, the limit of a single outlier, and an offline dataset's baseline."""

from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import td
from sb3_dueling.batch import Batch
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.replay.protocol import PriorityUpdate, ReplaySource

GAP_RATIO = 10.0  # between two successive magnitudes, which separates the small rewards from the large ones
OUTLIER_RATIO = 100.0  # of an outlier to all other rewards
MAX_REWARD_RATIO = 1e9  # rewards this many times smaller than the largest are rounding errors, and count as 0
MAX_SCALED_REWARD = 10.0  # the largest positive reward, in reward scales
ROUNDING_ERROR = 1e-12  # the first reward after smaller ones is not an outlier
RECENT_REWARDS = 1000
# In reward scales below the median. Positive rewards raise the logged actions' values above those of untrained actions.
BASELINE_MARGIN = 0.3


class RewardBaseline(NamedTuple):
    """A constant that is part of every reward of an offline dataset, and so cannot affect the policy."""

    reward: float
    value: float  # its mean discounted sum


class ClippedReplay(NamedTuple):
    """Limits the returns of ``source``, relative to the network's value offset."""

    source: ReplaySource
    max_return: float
    value_offset: float

    def sample_batch(
        self, batch_size: int, env: VecNormalize | None, rng: np.random.Generator
    ) -> tuple[Batch, PriorityUpdate]:
        batch, update_priorities = self.source.sample_batch(batch_size, env, rng)
        returns = td.subtract_value_offset(batch.returns, batch.discounts, self.value_offset)
        returns = td.subtract_value_offset(
            returns.clip(-self.max_return, self.max_return), batch.discounts, -self.value_offset
        )
        return batch._replace(returns=returns), update_priorities


def find_outlier_limit(rewards: np.ndarray) -> float | None:
    """Return the limit for a single outlier, if there is one. Its mean cannot be estimated until it recurs."""
    second_largest, largest = np.partition(np.append(abs(rewards), 0), -2)[-2:].tolist()
    limit = OUTLIER_RATIO * second_largest
    return limit if second_largest > ROUNDING_ERROR and largest > limit else None


def compute_reward_scales(rewards: np.ndarray, outlier_limit: float | None) -> tuple[float, float]:
    """Return the mean magnitude of all rewards and of the small ones. ``rewards`` are oldest first."""
    magnitudes = _clip_magnitudes(rewards, outlier_limit)
    # Only the nonzero rewards count, so that sparse and dense rewards get the same scale.
    magnitudes = magnitudes[magnitudes > magnitudes.max() / MAX_REWARD_RATIO]
    if not len(magnitudes):
        return 0.0, 0.0
    # Small rewards that no longer occur do not count.
    return float(magnitudes.mean()), max(map(_compute_mean_below_gap, (magnitudes, magnitudes[-RECENT_REWARDS:])))


def _clip_magnitudes(rewards: np.ndarray, outlier_limit: float | None) -> np.ndarray:
    return np.abs(rewards, dtype=np.float64).clip(max=outlier_limit or np.inf)


def _compute_mean_below_gap(magnitudes: np.ndarray) -> float:
    """Return the mean below the first gap above the lower quartile, or that of all ``magnitudes`` if there is no gap."""
    magnitudes = np.sort(magnitudes)
    start = len(magnitudes) // 4
    gaps = np.flatnonzero(magnitudes[start + 1 :] > GAP_RATIO * magnitudes[start:-1])
    return float(magnitudes[: start + gaps[0] + 1 if len(gaps) else None].mean())


def compute_min_scale(rewards: np.ndarray, outlier_limit: float | None) -> float:
    """The policy seeks the largest reward, so the values approach it while it is still too rare to affect the mean."""
    return min(float(rewards.max(initial=0)), outlier_limit or np.inf) / MAX_SCALED_REWARD


def exceeds_rewards(values: np.ndarray, rewards: np.ndarray, outlier_limit: float | None) -> bool:
    """Compare the mean squares. Those of ``values`` are larger if a large reward is unavoidable for more than one step."""
    return bool(np.square(values, dtype=np.float64).mean() > np.square(_clip_magnitudes(rewards, outlier_limit)).mean())


def compute_median(rewards: np.ndarray) -> float:
    """Return one of the rewards, so that its repetitions cancel exactly."""
    return float(np.quantile(rewards, 0.5, method="lower"))


def find_reward_baseline(dataset: PrioritizedReplayBuffer, gamma: float, env: VecNormalize | None) -> RewardBaseline | None:
    """Return a baseline near the median reward, if the number of rewards does not depend on the actions."""
    rewards = dataset.rewards[: dataset.pos, 0]
    terminations = dataset.dones[: dataset.pos, 0] > 0
    lengths = np.diff(np.flatnonzero(dataset.columns["discontinuities"][: dataset.pos, 0]), prepend=-1)
    if not np.ptp(rewards) or TURN_PASSED in dataset.columns:  # in a game, the rewards' signs alternate
        return None
    if not terminations.any() and gamma < 1:
        horizon = 1 / (1 - gamma)
    elif terminations.sum() == len(lengths) > 1 and (lengths == lengths[0]).all():
        horizon = (gamma ** np.arange(lengths[0])).cumsum().mean()
    else:
        return None
    median = compute_median(rewards)
    deviations = rewards - median
    _, small_scale = compute_reward_scales(deviations, find_outlier_limit(deviations))
    reward = median - BASELINE_MARGIN * min(float(abs(deviations).mean()), small_scale)
    unit = np.sqrt(env.ret_rms.var + env.epsilon) if env is not None and env.norm_reward else 1
    return RewardBaseline(reward, float(np.float32(reward * horizon / unit)))
