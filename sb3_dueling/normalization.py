"""Fits a policy's input and reward scales to the replay buffer's contents, so that the env's units do not matter."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import reward_scaling, td
from sb3_dueling.batch import map_arrays, to_device
from sb3_dueling.config import DQNConfig
from sb3_dueling.learners.threads import limit_to_one_thread
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.replay.adapter import Replay, unwrap_buffer
from sb3_dueling.replay.protocol import ReplaySource
from sb3_dueling.reward_scaling import OUTLIER_RATIO, ClippedReplay, RewardBaseline
from sb3_dueling.spaces import CategoryValidator, Key, get_part, get_subspaces, join_parts
from sb3_dueling.type_aliases import Observations

SAMPLE_SIZE_RANGE = 50, 1000  # observations
TARGET_SAMPLE_VALUES = 400_000  # scalars in a sample, so large observations get a smaller one
REWARD_SCALE_TOLERANCE = 2.0  # the reward scale is refitted when it is off by this factor
RECENT_TRANSITIONS = 500
RECENT_SAMPLE_FRACTION = 0.1
GOLDEN_RATIO = (1 + 5**0.5) / 2
# In timesteps plus gradient steps. It is half of the stored transitions within these bounds, but at least a twentieth.
FIT_INTERVAL_RANGE = 250, 1000


class ScaleFitter:
    """Decides when the scales are refitted. Its ``time`` counts lifetime timesteps plus gradient steps."""

    def __init__(self) -> None:
        self.next_fit_time = 0
        self.max_reward = 0.0  # in absolute value, to within a factor of OUTLIER_RATIO
        self.outlier_limit: tuple[float, float] | None = None  # the arguments of ClippedReplay, while an outlier is stored
        self.has_large_values = False  # whether the greedy actions' values have exceeded the rewards, which ends expansion
        self.used_vec_normalize = False
        self.reward_baseline: RewardBaseline | None = None  # until the model learns from anything but its dataset

    def request_fit(self) -> None:
        self.next_fit_time = 0

    def observe_rewards(self, rewards: np.ndarray) -> None:
        max_reward = max(map(abs, rewards.tolist()))
        if max_reward > OUTLIER_RATIO * self.max_reward:
            self.max_reward = max_reward
            self.request_fit()

    def limit_outlier(self, source: ReplaySource) -> ReplaySource:
        return source if self.outlier_limit is None else ClippedReplay(source, *self.outlier_limit)

    def is_due(self, policy: DuelingDQNPolicy, replay: Replay, time: int, is_offline: bool) -> bool:
        is_outdated = time >= self.next_fit_time or (self.reward_baseline is not None and not is_offline)
        # A learning rate of 0 freezes the policy.
        return is_outdated and bool(_list_replays(replay) and policy.optimizer.param_groups[0]["lr"])

    @limit_to_one_thread
    def fit(
        self,
        policy: DuelingDQNPolicy,
        replay: Replay,
        env: VecNormalize | None,
        config: DQNConfig,
        time: int,
        is_offline: bool,
    ) -> None:
        replays = _list_replays(replay)
        network = policy.q_net
        network.prepare_fit()
        if network.has_reward_scale and not policy.q_net_target.has_reward_scale:
            policy.q_net_target.mark_pretrained()
        sample, n_recent = _sample_observations(policy, replay, env)
        _fit_input_scales(policy, sample, n_recent)

        baseline = None
        if is_offline and config.scale_rewards and replay.offline_dataset is not None and not replay.n_stored:
            baseline = reward_scaling.find_reward_baseline(replay.offline_dataset, config.gamma, env)
        # The value offset of a trained network is fixed.
        if baseline is None or not network.has_reward_scale:
            self.reward_baseline = baseline
        self.outlier_limit = None
        if config.scale_rewards:
            replay.rescale_priorities(self._fit_reward_scale(policy, replay, env, config.gamma, sample))
        elif not network.has_reward_scale or network.reward_scale != 1:
            replay.rescale_priorities(_set_reward_scale(policy, 1.0, sample, bool(network.curvature)))
        self.next_fit_time = time + compute_fit_interval(sum(source.n_stored for source in replays))

    def _fit_reward_scale(
        self, policy: DuelingDQNPolicy, replay: Replay, env: VecNormalize | None, gamma: float, sample: Observations
    ) -> float:
        """Return the factor by which the fit has changed the TD errors."""
        network = policy.q_net
        replays = _list_replays(replay)
        normalize = env.normalize_reward if env else np.asarray
        raw_rewards = _read_column(replays, "rewards")
        rewards = normalize(raw_rewards)
        limit = reward_scaling.find_outlier_limit(rewards)
        self.max_reward = limit / OUTLIER_RATIO if limit else float(abs(rewards).max())
        # The scale is fitted to the residuals of the rewards after the value offset.
        offset = self.reward_baseline.value if self.reward_baseline else network.value_offset.item()
        if self.reward_baseline:
            rewards = normalize(raw_rewards - reward_scaling.compute_median(raw_rewards))
        elif offset:
            terminations = _read_column(replays, "dones") * (1 - _read_column(replays, "timeouts"))
            rewards = td.subtract_value_offset(rewards, gamma * (1 - terminations.astype(np.float64)), offset)
        if self.reward_baseline or offset:  # the rewards have changed
            limit = reward_scaling.find_outlier_limit(rewards)
        if limit:
            self.outlier_limit = limit, offset

        scale, small_scale = reward_scaling.compute_reward_scales(rewards, limit)
        if not scale:  # all rewards are 0
            return 1.0
        # Expanded outputs resolve small rewards beside large ones that the greedy actions avoid.
        may_expand = bool(network.curvature) or scale > reward_scaling.GAP_RATIO * small_scale
        # If large values are bootstrapped, the expansion amplifies their errors until they diverge.
        if may_expand and network.has_reward_scale and not self.has_large_values:
            values = _compute_greedy_values(policy, sample).numpy(force=True) * network.reward_scale.item()
            self.has_large_values = reward_scaling.exceeds_rewards(values, rewards, limit)
        is_expanded = may_expand and not self.has_large_values
        # A dataset's rare rewards stay rare, and a larger scale would strengthen its conservative term.
        online_rewards = rewards[len(rewards) - replay.n_stored :]
        scale = small_scale if is_expanded else max(scale, reward_scaling.compute_min_scale(online_rewards, limit))
        is_current = network.has_reward_scale and is_expanded == bool(network.curvature)
        if is_current and 1 / REWARD_SCALE_TOLERANCE <= network.reward_scale.item() / scale <= REWARD_SCALE_TOLERANCE:
            return 1.0
        return _set_reward_scale(policy, scale, sample, is_expanded, offset)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | dict(reward_baseline=self.reward_baseline and tuple(self.reward_baseline))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        baseline = state.get("reward_baseline")
        vars(self).update(state, reward_baseline=baseline and RewardBaseline(*baseline))


def compute_fit_interval(n_stored: int) -> int:
    return max(int(np.clip(n_stored // 2, *FIT_INTERVAL_RANGE)), n_stored // 20)


def _list_replays(replay: Replay) -> list[Replay]:
    """Return the offline dataset and the replay buffer, unless they are empty."""
    return [source for source in (replay.offline_dataset, replay) if source is not None and source.n_stored]


def _read_column(replays: list[Replay], name: str) -> np.ndarray:
    """Return the stored values of one of SB3's arrays, oldest first."""
    buffers = map(unwrap_buffer, replays)
    return np.concatenate([np.roll(getattr(buffer, name)[: buffer.size()], -buffer.pos, 0).ravel() for buffer in buffers])


def _sample_observations(policy: DuelingDQNPolicy, replay: Replay, env: VecNormalize | None) -> tuple[Observations, int]:
    """Return observations, oldest first, and how many at the end are from the latest ``RECENT_TRANSITIONS``."""
    observation_size = get_flattened_obs_dim(policy.q_net.observation_space)
    sample_size = int(np.clip(TARGET_SAMPLE_VALUES // observation_size, *SAMPLE_SIZE_RANGE))
    parts = [_read_latest_observations(source, source.n_stored, sample_size, env) for source in _list_replays(replay)]
    n_recent = 0
    if replay.n_stored > RECENT_TRANSITIONS and policy.q_net.scaler:
        n_recent = max(int(RECENT_SAMPLE_FRACTION * sample_size), SAMPLE_SIZE_RANGE[0])
        parts.append(_read_latest_observations(replay, RECENT_TRANSITIONS, n_recent, env))
    sample = map_arrays(lambda *arrays: np.concatenate(arrays), *parts)
    CategoryValidator(policy.q_net.observation_space).validate(sample)
    return sample, n_recent


def _read_latest_observations(replay: Replay, n_latest: int, sample_size: int, env: VecNormalize | None) -> Observations:
    """Low-discrepancy indices cover the ``n_latest`` transitions evenly, and alias with no period of the env."""
    if n_latest <= sample_size:
        offsets = np.arange(n_latest)
    else:
        offsets = np.sort((np.arange(sample_size) * GOLDEN_RATIO % 1 * n_latest).astype(int))
    buffer = unwrap_buffer(replay)
    return replay.read_observations((buffer.pos * buffer.n_envs - n_latest + offsets) % replay.n_stored, env)


def _fit_input_scales(policy: DuelingDQNPolicy, sample: Observations, n_recent: int) -> None:
    online = policy.q_net
    target = policy.q_net_target
    subspaces = get_subspaces(online.observation_space)

    def preprocess_part(key: Key) -> np.ndarray:
        part = get_part(sample, key)
        return part / np.float32(255) if online.normalize_images and is_image_space(subspaces[key]) else part

    for key, scaler in online.image_scalers.items():
        scaler.fit(to_device(preprocess_part(key), policy.device).float())
        if target_scaler := target.image_scalers.get(key):
            target_scaler.load_state_dict(scaler.state_dict())
    if online.scaler and not (online.scaler.is_fitted.any() and _is_frozen(policy, 0)):
        parts = {key: preprocess_part(key) for key in online.scaler.columns}
        statistics = online.scaler.compute_statistics(join_parts(parts), n_recent)
        for network in (online, target):
            if network.scaler:
                network.scaler.refit(statistics, network.get_linear_layers(0))


@th.no_grad()
def _set_reward_scale(
    policy: DuelingDQNPolicy, scale: float, sample: Observations, is_expanded: bool = False, offset: float = 0.0
) -> float:
    network = policy.q_net
    if not network.has_reward_scale:
        network.initialize_values(scale, is_expanded, offset)
        policy.q_net_target.initialize_values(scale, is_expanded, offset)
        return 1.0
    if _is_frozen(policy, -1):
        return 1.0
    reference_output = 1.0
    if is_expanded or network.curvature:
        outputs = td.compress_values(_compute_greedy_values(policy, sample), network.curvature)
        reference_output = max(outputs.abs().quantile(0.9).item(), 1e-3)
    policy.q_net_target.set_reward_scale(scale, is_expanded, reference_output)
    return network.set_reward_scale(scale, is_expanded, reference_output)


@th.no_grad()
def _compute_greedy_values(policy: DuelingDQNPolicy, sample: Observations) -> th.Tensor:
    """Return max Q(s, .) without the value offset, in reward scales."""
    network = policy.q_net
    policy.set_training_mode(False)
    return (network(to_device(sample, policy.device)).amax(1) - network.value_offset) / network.reward_scale


def _is_frozen(policy: DuelingDQNPolicy, layer_index: int) -> bool:
    return not all(layer.weight.requires_grad for layer in policy.q_net.get_linear_layers(layer_index))
