"""The training loop: rollouts, and when updates run between them."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling import validation
from sb3_dueling.algorithm import buffers
from sb3_dueling.algorithm.base import BaseDQN
from sb3_dueling.algorithm.callback_setup import align_eval_wrappers, attach_eval_masks
from sb3_dueling.learners import learning_rates
from sb3_dueling.replay.adapter import wrap_buffer
from sb3_dueling.spaces import check_finite
from sb3_dueling.type_aliases import Observations
from sb3_dueling.vec_envs import patch_vec_env

# At these rows, the buffer estimates the memory of its frames again.
MEMORY_CHECK_ROWS = frozenset(2**power for power in range(2, 32))


class RolloutDQN(BaseDQN):
    """DQN's loop and its hooks for subclasses. ``train`` and ``predict`` are left to ``DuelingDoubleDQN``."""

    _last_original_obs: Observations
    checkpoint_run_id: str | None = None  # set by ResumableCheckpointCallback, and kept by save() and load()
    _is_offline = False  # whether learn_offline() is running
    _n_train_calls = 0  # of DuelingDoubleDQN.train(), which a subclass may not call

    def _is_subclass(self) -> bool:
        raise NotImplementedError

    def _overrides_predict(self) -> bool:
        raise NotImplementedError

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DuelingDoubleDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Like ``DQN.learn``. By default the learning rate and ε decay over each call, and start lower in later calls."""
        # Only a callback or a subclass can replace the networks while this runs.
        can_skip_guards = callback is None and not self._is_subclass()
        env = buffers.require_env(self.env)
        with ExitStack() as exit_stack:
            exit_stack.enter_context(align_eval_wrappers(callback, env, self._encoder.history is not None))
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            exit_stack.enter_context(self._collector.run(env))
            if can_skip_guards:
                exit_stack.enter_context(self._learners.disable_guards(self.policy))
            callback.on_training_start(locals(), globals())
            exit_stack.enter_context(attach_eval_masks(callback))
            can_overlap = self._can_overlap_updates()
            # Random actions are taken once in a model's lifetime, and not at all after offline training.
            earlier_timesteps = self._scheduler.lifetime_timesteps - self.num_timesteps
            while self.num_timesteps < self._total_timesteps:
                rollout = self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    train_freq=self._config.train_freq,
                    action_noise=self.action_noise,
                    callback=callback,
                    learning_starts=0 if self._scheduler.n_offline_updates else self.learning_starts - earlier_timesteps,
                    replay_buffer=self.replay_buffer,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                if gradient_steps and self._can_train():
                    self._collector.n_updates_due += gradient_steps
                    if self.num_timesteps >= self._total_timesteps or not can_overlap:
                        self._run_due_updates()
            self._finish_updates()
            callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total_timesteps = validation.check_timesteps("total_timesteps", total_timesteps)
        env = buffers.require_env(self.env)
        self._check_vec_normalize()
        self._collector.attach(env, self._config.use_masking, self._config.accelerate)
        self._configure_components()
        self._scale_fitter.used_vec_normalize = getattr(self._vec_normalize_env, "norm_obs", False)
        if self._collector.needs_reset():
            self._last_obs = None
        is_reset = reset_num_timesteps or self._last_obs is None
        self._scheduler.call_length = total_timesteps
        # DQN's version ends the last episode, where a discontinuity is enough.
        with patch_vec_env(env):
            result = BaseAlgorithm._setup_learn(
                self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        self._update_capacity()
        self._start_collection(is_reset)
        self._prepare_buffer()
        if self.verbose >= 1 and not self._scheduler.lifetime_timesteps:
            print(f"Settings: {self._config.format(self.policy.architecture)}")
            print(f"Action masks: {self._collector.describe_mask_source()}")
        return result

    def _check_vec_normalize(self) -> None:
        normalizes_observations = getattr(self._vec_normalize_env, "norm_obs", False)
        # Only learn() and learn_offline() record the flag, and a script may have called train() instead.
        is_trained = self._n_updates and (self._scheduler.lifetime_timesteps or self._scheduler.n_offline_updates)
        if normalizes_observations and is_trained and not self._scale_fitter.used_vec_normalize:
            raise ValueError(
                "The model was trained on raw observations, but its env's VecNormalize has `norm_obs=True`, so the network "
                "would get inputs in other units. Pass `norm_obs=False` to VecNormalize, or train a new model."
            )
        if self._scale_fitter.used_vec_normalize and not normalizes_observations:
            raise ValueError(
                "The model was trained under VecNormalize, but its env does not normalize observations, so the network "
                "would get inputs in other units. Pass `env=VecNormalize.load(statistics_path, env)` to load()."
            )

    def _start_collection(self, is_reset: bool) -> None:
        """Prepare to act from ``_last_obs``, which follows the last stored transition unless ``is_reset``."""
        self._update_current_progress_remaining(self.num_timesteps, max(self._total_timesteps, 1))
        self._update_exploration_rate()
        assert self._last_obs is not None
        if self._vec_normalize_env is None:
            self._last_original_obs = self._last_obs
        self._collector.read_masks(self._last_original_obs, is_reset)
        if is_reset:
            check_finite("observation", self._last_original_obs)
            self._actor.exploration.end_episodes(slice(None))
            self._collector.restart_history(self._last_original_obs)
            self._replay.mark_discontinuity()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """DQN's loop, with its order of callbacks and its names in their ``locals``. A step that stops it is stored too."""
        self.policy.set_training_mode(False)
        collector = self._collector
        # A resumed run may start in the middle of a rollout.
        num_collected_steps, num_collected_episodes = collector.rollout_progress
        max_count = train_freq.frequency
        counts_steps = train_freq.unit is TrainFrequencyUnit.STEP
        has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        if has_callback:
            callback.on_rollout_start()
        can_skip_predict = self._can_skip_predict()
        continue_training = True
        try:
            while continue_training and (num_collected_steps if counts_steps else num_collected_episodes) < max_count:
                while collector.deferred_callbacks:
                    collector.deferred_callbacks.pop(0)()
                if can_skip_predict and self.num_timesteps >= learning_starts:
                    learner = self._learners.get_cached_learner(self.policy)
                    actions = buffer_actions = self._actor.select_training_actions(
                        learner,
                        self._last_obs,  # type: ignore[arg-type]
                        self._last_original_obs,
                        collector.masks,
                        self.exploration_rate,
                    )
                else:
                    self._actor.begin_step(collector.attach_history(self._last_original_obs), collector.masks)
                    actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
                    self._actor.end_step()
                if collector.n_updates_due:
                    new_obs, rewards, dones, infos = collector.step_concurrently(self._run_due_updates, env, actions)
                    self.policy.set_training_mode(False)
                else:
                    new_obs, rewards, dones, infos = collector.step(env, actions)
                self.num_timesteps += env.num_envs
                num_collected_steps += 1

                if has_callback:
                    callback.update_locals(locals())
                    continue_training = bool(callback.on_step())
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._on_step()
                num_collected_episodes += self._record_episodes(dones, infos, log_interval)
                collector.rollout_progress = num_collected_steps, num_collected_episodes
        except BaseException:
            self._actor.end_step()
            self._last_obs = None  # the env may have stepped past it
            raise
        if continue_training:
            collector.rollout_progress = 0, 0
            if has_callback:
                callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _can_skip_predict(self) -> bool:
        """Whether the actor can get its actions from the learner directly, as no method that selects them is overridden."""
        self._learners.get_cached_learner(self.policy)
        is_overridden = getattr(self._sample_action, "__func__", None) is not RolloutDQN._sample_action
        is_overridden = is_overridden or self._overrides_predict() or self._learners.policy_overrides_predict
        return self._encoder.is_identity and not is_overridden

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < learning_starts:
            actions = self._actor.sample_random_actions()
        elif state := self._collector.get_policy_state():
            actions, _ = self.predict(self._last_obs, state, deterministic=False)  # type: ignore[arg-type]
        else:
            actions, _ = self.predict(self._last_obs, deterministic=False)  # type: ignore[arg-type]
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        replay = self._replay if replay_buffer is self.replay_buffer else wrap_buffer(replay_buffer)
        raw_obs = self._collector.store(replay, self._last_original_obs, buffer_action, new_obs, reward, dones, infos)
        if replay_buffer.pos in MEMORY_CHECK_ROWS and not replay_buffer.full:
            self._prepare_buffer()
        self._scale_fitter.observe_rewards(reward)
        self._last_obs = new_obs
        self._last_original_obs = raw_obs

    def _record_episodes(self, dones: np.ndarray, infos: list[dict[str, Any]], log_interval: int | None) -> int:
        """Update the episode statistics, and return the number of episodes that have ended."""
        for info in infos:
            if info.get("episode"):
                self.ep_info_buffer.append(info["episode"])  # type: ignore[union-attr]
        done_indices = dones.nonzero()[0].tolist()
        if done_indices:
            self._actor.exploration.end_episodes(done_indices)
            successes = (infos[index].get("is_success") for index in done_indices)
            self.ep_success_buffer.extend(is_success for is_success in successes if is_success is not None)  # type: ignore[union-attr]
            previous_count = self._episode_num
            self._episode_num += len(done_indices)
            if log_interval is not None and self._episode_num // log_interval > previous_count // log_interval:
                self.dump_logs()
        return len(done_indices)

    def _on_step(self) -> None:
        self._n_calls += 1
        self._scheduler.lifetime_timesteps += self.n_envs
        interval = self._config.target_update_interval
        if interval is not None and self._n_calls % max(interval // self.n_envs, 1) == 0:
            self._learners.get_learner(self.policy).update_target(self.tau)
        if self.exploration_rate != self._scheduler.exploration_rate:
            warnings.warn(
                "`exploration_rate` was assigned during learn(), which overwrites it at each step. "
                "Assign `exploration_initial_eps` and `exploration_final_eps`, or `exploration_schedule`.",
                stacklevel=1,
            )
        self._update_exploration_rate()
        self._logger.record("rollout/exploration_rate", self.exploration_rate)

    # Schedules

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the total, and a linear schedule would then give a negative learning rate.
        self._current_progress_remaining = max(1.0 - num_timesteps / total_timesteps, 0.0)

    def _update_exploration_rate(self) -> None:
        self.exploration_rate = self._scheduler.update_exploration_rate(
            self.exploration_schedule, self._current_progress_remaining, self._total_timesteps - self.num_timesteps
        )

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        if self._config.learning_rate_decay and learning_rates.is_new_optimizer(self.policy.optimizer):
            self._change_settings(learning_rate=self.policy.optimizer.defaults["lr"], learning_rate_decay=False)
        self._adopt_optimizer_rate()
        rate = self._scheduler.compute_learning_rate(
            self.lr_schedule,
            self._current_progress_remaining,
            remaining_steps=None if self._is_offline else self._total_timesteps - self.num_timesteps,
            rollout_steps=self._config.train_freq.frequency * self.n_envs if self._collector.is_running else None,
            n_stored=math.inf if self.replay_buffer.full else self._replay.n_stored,
        )
        self._logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            learning_rates.set_rate(optimizer, rate)

    # Updates

    def _can_train(self) -> bool:
        replay = self._replay
        return max(replay.n_added, replay.n_stored) > self.learning_starts and replay.can_sample

    def _can_overlap_updates(self) -> bool:
        """Whether a rollout's updates run during the next env step, at the cost of one action selected before them."""
        # An overridden collect_rollouts() or train() may rely on DQN's order.
        overrides_rollouts = getattr(self.collect_rollouts, "__func__", None) is not RolloutDQN.collect_rollouts
        if overrides_rollouts or self._overrides_train() or not self._config.accelerate:
            return False
        return self._collector.steps_in_background or self._learners.get_learner(self.policy).asynchronous

    def _run_due_updates(self) -> None:
        gradient_steps = self._collector.n_updates_due
        self._collector.n_updates_due = 0
        if not self._can_train():  # a callback has emptied the buffer
            return
        # A train() that was written for DQN neither fits the scales nor applies soft updates.
        if self._overrides_train():
            self._fit_scales()
        n_train_calls = self._n_train_calls
        self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
        if self._n_train_calls == n_train_calls and self._config.target_update_interval is None:
            self._learners.get_learner(self.policy).update_target(1 - (1 - self.tau) ** gradient_steps)

    def _fit_scales(self) -> None:
        time = self._scheduler.lifetime_timesteps + self._n_updates
        if self._scale_fitter.is_due(self.policy, self._replay, time, self._is_offline):
            self._finish_updates()  # their TD errors are in the current reward scale
            self._scale_fitter.fit(self.policy, self._replay, self._vec_normalize_env, self._config, time, self._is_offline)
            self._update_capacity()

    def _update_capacity(self) -> None:
        buffers.update_capacity(self._replay, self._config, self._scheduler.lifetime_timesteps, self._collector.columns)

    def _prepare_buffer(self) -> None:
        """Allocate for the rest of this ``learn()`` call, whose last rollout may overshoot."""
        remaining_steps = self._total_timesteps - self.num_timesteps + self._config.train_freq.frequency * self.n_envs
        self._replay.prepare(max(remaining_steps, 0), self._collector.columns)

    # The interface for checkpoints

    def get_exit_stack(self) -> ExitStack | None:
        """Return the stack that unwinds when ``learn()`` exits, or None outside ``learn()``."""
        return self._collector.exit_stack

    def defer_callback(self, function: Callable[[], None]) -> None:
        """Call ``function`` before the next env step, when the last transition has been stored."""
        self._collector.deferred_callbacks.append(function)

    def skip_learn_call(self) -> None:
        """End the current ``learn()`` call before its first step."""
        self._total_timesteps = self.num_timesteps

    def get_collection_state(self) -> dict[str, Any]:
        """Return what a checkpoint needs beyond the files of ``save`` and ``save_replay_buffer``."""
        return dict(actor=self._actor.state_dict(), collector=self._collector.state_dict())

    def restore_model(self, attributes: dict[str, Any], parameters: dict[str, Any]) -> None:
        """Take the attributes and parameters of a saved model."""
        network_names = ("_architecture", "policy_class")
        needs_rebuild = any(attributes[name] != getattr(self, name) for name in network_names)
        needs_rebuild |= bool(attributes["policy_kwargs"]) and not self.policy_kwargs
        self._set_attributes(attributes)
        self._load_config(vars(self), {})
        self._num_timesteps_at_start = self.num_timesteps
        if needs_rebuild:
            self._setup_encoder()
            self._setup_policy()
        self.set_parameters(parameters)
        self._configure_components()

    def restore_collection(self, buffer_path: Path, collection_state: dict[str, Any]) -> None:
        """Continue a saved run after ``restore_model``, in a ``learn()`` call that has just reset its env."""
        self.load_replay_buffer(buffer_path)
        self._collector.attach(buffers.require_env(self.env), self._config.use_masking, self._config.accelerate)
        self._prepare_buffer()
        self._configure_components()
        self._actor.load_state_dict(collection_state["actor"])
        self._collector.load_state_dict(collection_state["collector"])
        if normalizer := self._vec_normalize_env:
            self._last_obs = normalizer.normalize_obs(normalizer.old_obs)
        self._start_collection(is_reset=True)
