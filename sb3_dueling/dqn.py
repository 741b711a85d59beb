"""The ``DuelingDoubleDQN`` class."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn import policies as sb3_policies

from sb3_dueling.actions import check_action_space
from sb3_dueling.algorithm.offline import OfflineDQN
from sb3_dueling.batch import to_device, to_numpy
from sb3_dueling.history import State
from sb3_dueling.learners import StepSettings
from sb3_dueling.nesting import is_tuple
from sb3_dueling.offline.sampler import MixedReplaySampler
from sb3_dueling.policies import (
    CnnPolicy,
    GridPolicy,
    ImpalaCnnPolicy,
    MlpPolicy,
    MultiInputPolicy,
    NatureCnnPolicy,
    convert_to_batch,
)
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.replay.protocol import ReplaySource
from sb3_dueling.spaces import NON_FINITE_PREDICT_INPUT, CategoryValidator, check_finite
from sb3_dueling.type_aliases import Observations

Observation = np.ndarray | dict[str, Any] | tuple


class DuelingDoubleDQN(OfflineDQN):
    """
    SB3's DQN with a dueling head (Wang et al. 2016), the double target (van Hasselt et al. 2016), soft target updates,
    prioritized replay (Schaul et al. 2016) and n-step returns.

    It takes every argument of ``DQN``, in the same order and with the same meaning. Where the default is None, it depends
    on the observations or on other values: see docs/settings.md. These differ from ``DQN`` or are new:

    :param tau: The weight of the online weights in a target update. It is 1 by default with a ``target_update_interval``.
    :param target_update_interval: The number of timesteps between target updates, as in ``DQN``.
        If None, it gets a soft update after every gradient step, or with ``tau=1`` DQN's interval of 10,000.
    :param n_steps: The maximum number of rewards in an n-step return, for any observation space
    :param td_target: Which networks select and evaluate the next action: ``"double"`` (online, target),
        ``"target"`` (the target network does both) or ``"online"``
    :param advantage_learning: The fraction of the action gap that is subtracted from the TD target
        (Bellemare et al. 2016). It widens the gaps by 1 / (1 - fraction), so that noise changes fewer choices.
    :param exploration_fraction: As in DQN, the fraction of the timesteps since ``num_timesteps`` was reset over which ε
        decays. If None, it decays over each ``learn()`` call, and starts lower the more timesteps the model has taken.
    :param learning_rate_decay: Whether ``learning_rate`` decays to 0 with the same factor as ε.
        True by default if ``learning_rate`` has its default value.
    :param max_buffer_size: The capacity doubles from ``buffer_size`` up to this value during training.
        By default 1,000,000 if ``buffer_size`` has its default value, and else ``buffer_size``.
    :param loss: ``"mse"``, which learns the mean of the returns, or ``"huber"``, which down-weights outliers
    :param scale_rewards: Whether the network learns in units of the typical reward. Q-values stay in the env's units.
    :param cut_traces: Whether an n-step return stops before an action that is clearly not the greedy one.
        True by default with a ``PrioritizedReplayBuffer``.
    :param prioritized_replay: Whether to sample by TD error. True by default with a ``PrioritizedReplayBuffer``.
    :param prioritized_replay_alpha: The exponent on priorities
    :param prioritized_replay_beta0: The exponent on importance weights at first. It rises linearly to 1, the default.
    :param prioritized_replay_eps: Added to each absolute TD error, so that every transition can be sampled
    :param exploration_max_hold: For how many steps a random action may be repeated. By default, each step samples again.
    :param exploration_round_robin: Whether a random action is one of those tried least in the state, rather than uniform.
        True by default, except for images.
    :param exploration_per_episode: Whether each episode samples its own ε and exploration mode.
        True by default, if ``exploration_fraction`` is None.
    :param cql_weight: The weight of the conservative term, which keeps the policy close to the actions of ``add_episodes``
    :param history_length: The network sees this many of the latest observations, and the actions between them.
        Above 1, ``predict`` needs its ``state``.
    :param compress_frames: Keep the frames in the replay buffer LZ4-compressed
    :param bfloat16: Run the networks under bfloat16 autocast
    :param use_masking: Whether to apply an env's ``action_masks()``, ``obs["action_mask"]`` or ``info["action_mask"]``
    :param accelerate: Use the fastest learner that supports the network, and train while the envs step where that is faster.
        If False, plain eager PyTorch, in DQN's order.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "NatureCnnPolicy": NatureCnnPolicy,
        "ImpalaCnnPolicy": ImpalaCnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "GridPolicy": GridPolicy,
    }

    def __init__(
        self,
        policy: str | type[sb3_policies.DQNPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        learning_rate_decay: bool | None = None,
        max_buffer_size: int | None = None,
        td_target: str = "double",
        advantage_learning: float = 0.0,
        loss: str | None = None,
        scale_rewards: bool = True,
        cut_traces: bool | None = None,
        prioritized_replay: bool | None = None,
        prioritized_replay_alpha: float | None = None,
        prioritized_replay_beta0: float | None = None,
        prioritized_replay_eps: float | None = None,
        exploration_max_hold: int | None = None,
        exploration_round_robin: bool | None = None,
        exploration_per_episode: bool | None = None,
        cql_weight: float = 0.1,
        history_length: int = 1,
        compress_frames: bool = False,
        bfloat16: bool = False,
        use_masking: bool = True,
        accelerate: bool = True,
    ) -> None:
        arguments = dict(locals())
        # A script for DQN may pass one of SB3's policy classes instead of its name.
        policy = {getattr(sb3_policies, name): name for name in DQN.policy_aliases}.get(policy, policy)
        if env is not None:
            env = maybe_make_env(env, verbose)  # type: ignore[arg-type]
            space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
            if is_tuple(space) and policy in ("MlpPolicy", "CnnPolicy"):
                policy = "MultiInputPolicy"  # the Tuple becomes a Dict
            env = self._wrap_env(env, verbose)
            check_action_space(env.action_space)
        super().__init__(policy, env, arguments)
        if _init_setup_model:
            self._setup_model()

    def _is_subclass(self) -> bool:
        return type(self) is not DuelingDoubleDQN

    def _overrides_train(self) -> bool:
        return getattr(self.train, "__func__", None) is not DuelingDoubleDQN.train

    def _overrides_predict(self) -> bool:
        return getattr(self.predict, "__func__", None) is not DuelingDoubleDQN.predict

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        self._fit_scales()
        config = self._config
        replay = self._replay
        replay.set_beta(self.prioritized_replay_beta)
        source: ReplaySource = replay
        if isinstance(replay, PrioritizedReplayBuffer) and replay.offline_dataset is not None:
            source = MixedReplaySampler(replay, self._is_offline, config.cql_weight, self._scale_fitter.reward_baseline)
        source = self._scale_fitter.limit_outlier(source)
        settings = StepSettings(
            config.td_target,
            config.advantage_learning,
            config.loss,
            config.max_grad_norm,
            tau=config.tau if config.target_update_interval is None else 0.0,
            # predict() cannot read masks that come in the info.
            penalize_illegal_actions=self._collector.mask_source == "info",
        )
        learner = self._learners.get_learner(self.policy)
        learner.run_updates(source, gradient_steps, batch_size, settings, self._vec_normalize_env, self._actor.rng)
        if not (self._collector.is_running or self._is_offline):  # learn() and learn_offline() finish the updates
            learner.finish_updates()

        self._n_train_calls += 1
        self._n_updates += int(gradient_steps)
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        learner.record_metrics(self._logger)
        if config.prioritized_replay:
            self._logger.record("train/beta", replay.beta)

    @property
    def used_masks(self) -> bool:
        """Whether the model was trained with action masks."""
        return self._mask_state.used_masks

    @property
    def used_vec_normalize(self) -> bool:
        """Whether the model was trained on observations from a ``VecNormalize``."""
        return self._scale_fitter.used_vec_normalize

    @property
    def reads_observation_masks(self) -> bool:
        """Whether ``predict`` takes its action masks from the observation."""
        return self._mask_state.reads_observation(self.observation_space, self._actor.actions)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Like ``DQN.predict``, but each observation of a batch explores independently.

        :param state: With a ``history_length``, the state that the previous call returned, or None at first
        :param episode_start: The rows that follow an episode's end. Their histories restart, and only their masks may
            allow no action.
        :param action_masks: The legal actions, (actions,) or (batch, actions)
        """
        actor = self._actor
        is_training_step = actor.is_collecting and observation is self._last_obs
        if is_training_step:
            batch: Observations = observation  # type: ignore[assignment]
            n_rows = self.n_envs
            vectorized = True
        else:
            batch, n_rows, vectorized = convert_to_batch(observation, self.policy)
            check_finite("observation", batch, NON_FINITE_PREDICT_INPUT)
        if action_masks is None and actor.is_collecting and n_rows == self.n_envs:
            legal_action_masks = actor.step_masks
        else:
            legal_action_masks = self._mask_state.find_masks(
                action_masks, observation, batch, n_rows, episode_start, self.observation_space, actor.actions
            )
        epsilon = None if deterministic else self.exploration_rate
        inputs, state = self._encoder.encode_arguments(batch, n_rows, state, episode_start)
        compute_scores = partial(self._compute_action_scores, batch, state)
        actions = actor.select_actions(inputs, n_rows, legal_action_masks, epsilon, compute_scores)
        if not is_training_step:  # the collector advances its own state
            state = self._encoder.advance_state(state, batch, actions)
        return actions if vectorized else actions.squeeze(0), state

    def _compute_action_scores(
        self, batch: Observations, state: State | None, inputs: Observations, deterministic: bool
    ) -> np.ndarray:
        get_backend = self._learners.get_cached_learner if self._actor.is_collecting else self._learners.get_inference_backend
        scores = get_backend(self.policy).compute_action_scores(inputs)
        if self._learners.policy_overrides_predict:  # its action has precedence, unless a mask forbids it
            with self.policy.ignore_masks():
                indices = self._actor.actions.from_env(self.policy.predict(batch, state, deterministic=deterministic)[0])
            scores[self._actor.actions.one_hot_encode(indices)] = np.inf
        return scores

    def q_values(
        self, observation: Observation, state: tuple[np.ndarray, ...] | None = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        """
        Q(s, .) for whatever ``predict`` accepts: (actions,), or (batch, actions) for a batch. If an action has several parts,
        their choices are concatenated, each with its Q given the best choices in the other parts.
        With a ``history_length``, pass the ``state`` and the ``episode_start`` that ``predict`` gets with this observation.
        """
        return self._run_inference(
            lambda tensor: (self._actor.actions.compute_choice_values(self.policy.q_net(tensor)),),
            observation,
            state,
            episode_start,
        )[0]

    def value_and_advantages(
        self, observation: Observation, state: tuple[np.ndarray, ...] | None = None, episode_start: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """V, (1,), and the centered A, (actions,), whose sum is Q. For a batch, (batch, 1) and (batch, actions)."""
        values, advantages = self._run_inference(self.policy.q_net.value_and_advantages, observation, state, episode_start)
        return values, advantages

    def _run_inference(
        self, function: Callable, observation: Observation, state: State | None, episode_start: np.ndarray | None
    ) -> list[np.ndarray]:
        batch, n_rows, vectorized = convert_to_batch(observation, self.policy)
        CategoryValidator(self.observation_space).validate(batch)
        inputs, _ = self._encoder.encode_arguments(batch, n_rows, state, episode_start)
        self.policy.set_training_mode(False)
        with th.no_grad():
            outputs = function(to_device(inputs, self.policy.device))
        return [to_numpy(output if vectorized else output[0]) for output in outputs]
