"""Greedy evaluation episodes, and the bias of Q-values relative to the returns observed in them."""

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import ClipReward
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_dueling import validation
from sb3_dueling.batch import map_arrays, to_numpy
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.history import State
from sb3_dueling.masks import Infos, MaskReader
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.self_play import wrap_aec_env
from sb3_dueling.spaces import Key, get_subspaces
from sb3_dueling.type_aliases import Observations
from sb3_dueling.vec_envs import TIME_LIMIT, seed_env, unwrap_vec_env

# An episode continues past its time limit until the cumulative discount falls to this value.
MIN_TAIL_DISCOUNT = 0.01


@dataclass
class Episode:
    """One entry per step. Observations and rewards are recorded after any ``VecNormalize``."""

    values: list[float] = field(default_factory=list)  # empty without ``record_streams``, as is ``advantages``
    advantages: list[np.ndarray] = field(default_factory=list)  # NaN for illegal actions
    actions: list[int | np.ndarray] = field(default_factory=list)  # zero-based: an index, or an array with one for each part
    q_values: list[float] = field(default_factory=list)  # of those actions
    rewards: list[float] = field(default_factory=list)
    observations: list[Observations] = field(default_factory=list)  # empty without ``keep_observations``
    states: list[State | None] = field(default_factory=list)  # the ``state`` of each kept observation
    turn_pass_steps: set[int] = field(default_factory=set)  # in self-play, the steps after which the opponent moves
    terminated: bool = False  # if not, it was truncated


class Overestimation(NamedTuple):
    """Means over the measured steps, in the units of Q."""

    predicted_q: float
    discounted_return: float
    bias: float  # predicted_q - discounted_return
    unseen_share: float  # the cumulative discount at truncation: the fraction of the return that is inferred
    n_steps: int


def evaluate_overestimation(
    model: DuelingDoubleDQN,
    env: GymEnv | str,
    n_eval_episodes: int = 10,
    *,
    max_steps: int = 5000,
    past_time_limit: bool = True,
    seed: int | None = None,
) -> Overestimation:
    """
    Compare Q(s, a) along greedy episodes with the discounted return that followed each step.

    :param model: The agent
    :param env: An env with the wrappers of the training env. It needs no ``VecNormalize`` if the model has one.
    :param n_eval_episodes: Number of episodes. Where a lost life ends an episode, each life is one.
    :param max_steps: Measure at most this many steps per episode, and run at most as many again for their returns
    :param past_time_limit: Whether to disable Gymnasium's ``TimeLimit`` during evaluation, since Q includes later rewards
    :param seed: Seed for the env
    """
    n_episodes = validation.make_integer_check(1)("n_eval_episodes", n_eval_episodes)
    max_steps = validation.make_integer_check(1)("max_steps", max_steps)
    should_disable_limits = validation.check_bool("past_time_limit", past_time_limit) and _bootstraps_time_limits(model)
    evaluator = GreedyEvaluator(model, env)
    check_same_rewards(model, evaluator.env)

    gamma = model.gamma
    horizon = _compute_horizon(gamma)
    with _disable_time_limits(evaluator.env, should_disable_limits) as limits:
        n_measured = min([max_steps, *limits])
        episodes = evaluator.run_episodes(n_episodes, n_measured + int(min(horizon, max_steps)), seed, record_streams=False)
    return compare_with_returns(episodes, gamma, n_measured)


def _compute_horizon(gamma: float) -> float:
    """Return the number of steps after which the cumulative discount is at most ``MIN_TAIL_DISCOUNT``."""
    if gamma == 1:
        return math.inf
    return math.ceil(math.log(MIN_TAIL_DISCOUNT, gamma)) if gamma else 1


def compare_with_returns(episodes: list[Episode], gamma: float, n_measured: int) -> Overestimation:
    """
    Measure the first ``n_measured`` steps of each episode.

    The return after a truncation is unobserved. Counting it as 0 would create a bias, and counting it as Q would hide one.
    So it counts as Q minus the unknown bias b: b = mean(Q - observed - w * (Q_last - b)), where w is the discount there.
    """
    steps = []
    for episode in episodes:
        q_values = episode.q_values
        n_observed = len(q_values) - (not episode.terminated)  # the last step of a truncated episode only gives Q_last
        step_return = 0.0 if episode.terminated else q_values[-1]
        discount = 0.0 if episode.terminated else 1.0
        for step in reversed(range(n_observed)):
            signed_gamma = -gamma if step in episode.turn_pass_steps else gamma
            step_return = episode.rewards[step] + signed_gamma * step_return
            discount = signed_gamma * discount
            if step < n_measured:
                steps.append((q_values[step], step_return, discount))
    predicted_q, bootstrapped_return, unobserved_fraction = np.mean(steps or [(math.nan, math.nan, 1.0)], axis=0).tolist()
    if unobserved_fraction == 1:
        warnings.warn(
            f"No return could be measured with `gamma={gamma}`: no episode terminated, "
            "and either `gamma` is 1 or each was truncated after one step.",
            stacklevel=3,
        )
    bias = math.nan if unobserved_fraction == 1 else (predicted_q - bootstrapped_return) / (1 - unobserved_fraction)
    return Overestimation(predicted_q, predicted_q - bias, bias, unobserved_fraction, len(steps))


class GreedyEvaluator:
    """
    Runs episodes with the best legal actions. It changes neither the model nor the statistics of any ``VecNormalize``.

    :param model: The agent
    :param env: An env, or its id. The model's ``VecNormalize`` replaces the env's.
    """

    def __init__(self, model: DuelingDoubleDQN, env: GymEnv | str) -> None:
        env = gym.make(env) if isinstance(env, str) else env
        env = wrap_aec_env(env)
        if not isinstance(env, gym.Env | VecEnv | VectorEnv):
            validation.raise_invalid_value("env", env, "a Gymnasium env, a VecEnv or an env id")
        env_normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
        self.model = model
        self.normalizer = model.get_vec_normalize_env() or env_normalizer
        if self.normalizer is None:
            warn_if_trained_normalized(model, "wrap the env with VecNormalize.load()")
        env = env if env_normalizer is None else env_normalizer.venv
        if not isinstance(env, VecEnv) or _get_observation_shapes(env) != _get_observation_shapes(model):
            env = model._wrap_env(env, monitor_wrapper=False)  # vectorizes it, and puts channels first
        if _get_observation_shapes(env) != _get_observation_shapes(model) or env.action_space != model.action_space:
            raise ValueError(
                f"`env` has the spaces {env.observation_space} and {env.action_space}, but the model has "
                f"{model.observation_space} and {model.action_space}. Apply the wrappers of the training env."
            )
        self.env = env
        self._actions = model.policy.action_encoding
        self._masks: np.ndarray | None = None
        self._mask_reader = MaskReader(env)

    def run_episodes(
        self,
        n_episodes: int,
        max_steps: int,
        seed: int | None = None,
        keep_observations: bool = False,
        record_streams: bool = True,
    ) -> list[Episode]:
        """
        The envs run in rounds of one episode each, or short episodes would be over-represented.

        :param record_streams: Whether to record V and A, which takes a second forward pass per step
        """
        if seed is not None:
            seed_env(self.env, validation.make_integer_check(0)("seed", seed))
        episodes: list[Episode] = []
        observations = None
        self._end_atari_games()
        while len(episodes) < n_episodes:
            round_episodes = [Episode() for _ in range(min(self.env.num_envs, n_episodes - len(episodes)))]
            if observations is None:
                observations = self.env.reset()
                self._read_masks(observations)
            active_episodes = dict(enumerate(round_episodes))
            observations = self._run_round(active_episodes, observations, max_steps, keep_observations, record_streams)
            episodes += round_episodes
        self._end_atari_games()
        return episodes

    def _read_masks(self, observations: VecEnvObs, done_indices: Sequence[int] = (), infos: Infos | None = None) -> None:
        use_masking = self.model.get_config().use_masking
        self._masks = self._mask_reader.read(observations, done_indices, infos) if use_masking else None

    def _end_atari_games(self) -> None:
        """Make the next ``reset()`` start a new Atari game even if lives remain."""
        if all(self.env.env_is_wrapped(EpisodicLifeEnv)):
            self.env.env_method("set_wrapper_attr", "was_real_done", True)

    def _run_round(
        self,
        active_episodes: dict[int, Episode],
        observations: VecEnvObs,
        max_steps: int,
        keep_observations: bool,
        record_streams: bool,
    ) -> VecEnvObs | None:
        """Fill ``active_episodes``, keyed by env index. Return the next observations if every env has just been reset."""
        self.model.policy.set_training_mode(False)
        encoder = self.model.policy.encoder
        state = None
        for step in range(max_steps):
            assert not isinstance(observations, tuple)  # _wrap_env flattens it
            # Copied, since VecFrameStack reuses its array.
            inputs = self.normalizer.normalize_obs(observations) if self.normalizer else map_arrays(np.copy, observations)
            # An env's history need not restart, since only its first episode of the round is recorded.
            encoded, state = encoder.encode_arguments(inputs, self.env.num_envs, state, step == 0)
            if record_streams:
                self._record_streams(active_episodes, inputs, state)
            with th.no_grad():
                outputs = to_numpy(self.model.q_net(self.model.policy.obs_to_tensor(encoded)[0]))
            indices = self._actions.select_greedy_actions(outputs, self._actions.to_output_masks(self._masks))
            q_values = outputs.mean(1, where=self._actions.one_hot_encode(indices))
            parts = self._actions.to_parts(indices)
            actions = self._actions.to_env(indices)
            observations, rewards, dones, infos = self.env.step(actions)
            self._read_masks(observations, dones.nonzero()[0].tolist(), infos)
            rewards = self.normalizer.normalize_reward(rewards) if self.normalizer else rewards
            for index, episode in list(active_episodes.items()):
                episode.actions.append(parts.item(index) if self._actions.is_discrete else parts[index])
                episode.q_values.append(q_values.item(index))
                episode.rewards.append(float(rewards[index]))
                if infos[index].get(TURN_PASSED):
                    episode.turn_pass_steps.add(step)
                if keep_observations:
                    episode.observations.append(map_arrays(itemgetter(index), inputs))
                    episode.states.append(state and tuple(array[index : index + 1] for array in state))
                if dones[index]:
                    episode.terminated = not (infos[index].get(TIME_LIMIT) and _bootstraps_time_limits(self.model))
                    del active_episodes[index]
            state = encoder.advance_state(state, inputs, actions)
            if not active_episodes:
                break
        return observations if dones.all() and not getattr(unwrap_vec_env(self.env), "has_reset_steps", False) else None

    def _record_streams(self, active_episodes: dict[int, Episode], inputs: Observations, state: State | None) -> None:
        # V + A equals Q only up to rounding, so actions are selected from a separate forward pass, as in predict().
        values, advantages = self.model.value_and_advantages(inputs, state)
        if self._masks is not None:
            advantages = np.where(self._masks, advantages, np.nan)
        for index, episode in active_episodes.items():
            episode.values.append(values.item(index))
            episode.advantages.append(advantages[index])


def check_same_rewards(model: DuelingDoubleDQN, env: VecEnv) -> None:
    """Evaluation envs often omit reward clipping and life loss, but Q has learned returns with them."""
    training_env = model.get_env()
    if training_env is None or getattr(training_env.unwrapped, "closed", False):
        return
    for setting, wrappers in (("clip_reward", (ClipRewardEnv, ClipReward)), ("terminal_on_life_loss", (EpisodicLifeEnv,))):
        training_value = _is_enabled(training_env, setting, wrappers)
        evaluation_value = _is_enabled(env, setting, wrappers)
        if training_value != evaluation_value:
            raise ValueError(
                f"The model trains with `{setting}={training_value}` and the evaluation env has "
                f"`{setting}={evaluation_value}`, so its returns are not those that Q predicts. "
                "Apply the wrappers of the training env."
            )


def _is_enabled(env: VecEnv, setting: str, wrappers: Sequence[type[gym.Wrapper]]) -> bool:
    return bool(getattr(env.unwrapped, setting, False)) or any(env.env_is_wrapped(wrapper)[0] for wrapper in wrappers)


def warn_if_trained_normalized(model: DuelingDoubleDQN, hint: str) -> None:
    if model.used_vec_normalize:
        warnings.warn(f"The model was trained under VecNormalize, whose statistics are missing: {hint}.", stacklevel=3)


def _bootstraps_time_limits(model: DuelingDoubleDQN) -> bool:
    return getattr(model.replay_buffer, "handle_timeout_termination", True)


def _get_observation_shapes(owner: VecEnv | DuelingDoubleDQN) -> dict[Key, tuple[int, ...] | None]:
    return {key: space.shape for key, space in get_subspaces(owner.observation_space).items()}


@contextmanager
def _disable_time_limits(env: VecEnv, should_disable_limits: bool) -> Iterator[list[int]]:
    """Yield the time limit of each env. ``TimeLimit`` is detected by its attributes, since the zoo replaces the class."""
    has_limits = should_disable_limits and env.has_attr("_max_episode_steps") and env.has_attr("_elapsed_steps")
    limits = env.get_attr("_max_episode_steps") if has_limits else []
    try:
        if has_limits:
            env.env_method("set_wrapper_attr", "_max_episode_steps", sys.maxsize)
        yield limits
    finally:
        for index, limit in enumerate(limits):
            env.env_method("set_wrapper_attr", "_max_episode_steps", limit, indices=index if len(set(limits)) > 1 else None)
