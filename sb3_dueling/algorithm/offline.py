"""Training on an offline dataset."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Self

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_dueling import masks, validation
from sb3_dueling.algorithm.callback_setup import (
    OfflineProgressBarCallback,
    align_eval_wrappers,
    attach_eval_masks,
    walk_callbacks,
)
from sb3_dueling.algorithm.rollouts import RolloutDQN
from sb3_dueling.offline.dataset import extend_dataset, initialize_normalizer
from sb3_dueling.offline.episodes import read_steps
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.self_play import is_self_play
from sb3_dueling.serialization.files import PathOrFile

INITIAL_EPSILON_AFTER_OFFLINE = 0.2


class OfflineDQN(RolloutDQN):
    """``add_episodes`` and ``learn_offline``, which calls the same ``train`` as ``learn`` does."""

    _online_progress: dict[str, float] | None = None  # the attributes that learn_offline() has overridden

    def add_episodes(self, episodes: object) -> Self:
        """
        Add logged episodes to the offline dataset, which is never overwritten. After an error, nothing has been added.

        :param episodes: A Minari dataset, what ``episodes_from_table`` returns, or any iterable of mappings with Minari's
            fields: ``observations`` (one more than the rest), ``actions``, ``rewards``, ``terminations`` and ``truncations``
        """
        if not isinstance(self._replay, PrioritizedReplayBuffer):
            name = type(self.replay_buffer).__name__
            raise ValueError(f"{name} cannot store an offline dataset: use the default replay buffer.")
        transitions = read_steps(episodes, self.observation_space, self.action_space, self._config.use_masking)
        if transitions.turn_passed is None and (self._is_self_play if self.env is None else is_self_play(self.env)):
            raise ValueError(
                "In self-play, each of `episodes` needs `infos['turn_passed']`, as SelfPlayEnv returns it: "
                "a flag for each observation, which is True if the previous move was the other player's."
            )
        extend_dataset(self._replay, transitions)
        self._scale_fitter.request_fit()
        return self

    def learn_offline(
        self,
        gradient_steps: int,
        log_interval: int | None = 1000,
        tb_log_name: str = "DuelingDoubleDQN",
        callback: MaybeCallback = None,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train on the episodes from ``add_episodes``, and step no env. The policy stays close to the dataset's actions.
        A later ``learn()`` continues from it, with no random warm-up and little exploration.

        :param gradient_steps: The number of updates. The learning rate's schedule spans them,
            and ``target_update_interval`` counts them.
        :param log_interval: Gradient steps between two outputs of the logger
        :param tb_log_name: The name of the run for TensorBoard
        :param callback: Called after each gradient step. Meanwhile ``num_timesteps`` counts gradient steps.
        :param progress_bar: Whether to display a progress bar, which needs tqdm and rich
        """
        gradient_steps = validation.make_integer_check(1)("gradient_steps", gradient_steps)
        log_interval = validation.make_optional_check(validation.make_integer_check(1))("log_interval", log_interval)
        _check_offline_callbacks(callback)
        self._setup_offline(tb_log_name)
        interval = self._config.target_update_interval
        online_progress = dict(num_timesteps=self.num_timesteps, _current_progress_remaining=self._current_progress_remaining)
        with ExitStack() as exit_stack:
            # SB3's callbacks label logs and files with num_timesteps.
            exit_stack.enter_context(self._override_attributes(online_progress | dict(num_timesteps=self._n_updates)))
            exit_stack.enter_context(self._override_attributes(dict(_is_offline=True, _online_progress=online_progress)))
            exit_stack.enter_context(align_eval_wrappers(callback, self.env, self._encoder.history is not None))
            callback = self._init_callback(callback, progress_bar)
            total_timesteps = self.num_timesteps + gradient_steps  # callbacks read it from the locals
            callback.on_training_start(locals(), globals())
            exit_stack.enter_context(attach_eval_masks(callback))
            for step in range(1, gradient_steps + 1):
                self._current_progress_remaining = 1 - (step - 1) / gradient_steps
                self.train(1, self.batch_size)
                self.num_timesteps += 1
                self._scheduler.n_offline_updates += 1
                if interval and self._scheduler.n_offline_updates % interval == 0:
                    self._learners.get_learner(self.policy).update_target(self.tau)
                if log_interval and step % log_interval == 0:
                    self._finish_updates()
                    self.logger.dump(self._n_updates)
                callback.update_locals(locals())
                if not callback.on_step():
                    break
            self._finish_updates()
            callback.on_training_end()
        return self

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if progress_bar and self._is_offline:
            if not isinstance(callback, list):
                callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
            return super()._init_callback([*callback, OfflineProgressBarCallback()])
        return super()._init_callback(callback, progress_bar)

    @contextmanager
    def _override_attributes(self, values: Mapping[str, object]) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(previous)

    def save(self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Like ``DQN.save``, but the file at ``path`` is replaced atomically."""
        with self._override_attributes(self._online_progress or {}):
            super().save(path, exclude, include)

    def _setup_offline(self, tb_log_name: str) -> None:
        dataset = self._replay.offline_dataset
        normalizer = self._vec_normalize_env
        if dataset is None:
            raise ValueError("There is no offline dataset: call add_episodes(), or load_replay_buffer() after load().")
        self._check_vec_normalize()
        if self._config.use_masking:
            masks.check_not_normalized(normalizer)
            env_has_masks = self.env is not None and masks.has_action_masks(self.env)
            self._mask_state.used_masks |= "masks" in dataset.columns or env_has_masks
            self._mask_state.used_method |= env_has_masks
        if normalizer is not None:
            initialize_normalizer(normalizer, dataset)
            self._scale_fitter.used_vec_normalize = normalizer.norm_obs
        # The model has a policy before its first step, so by default no episode is mostly random.
        if self._config.is_default("exploration_per_episode"):
            self._change_settings(exploration_per_episode=False)
        if self._config.is_default("exploration_initial_eps") and getattr(self.exploration_schedule, "start", None) == 1:
            self._change_settings(exploration_initial_eps=max(INITIAL_EPSILON_AFTER_OFFLINE, self.exploration_final_eps))
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name)


def _check_offline_callbacks(callback: MaybeCallback) -> None:
    from sb3_dueling.serialization.checkpoint import ResumableCheckpointCallback  # deferred: it imports this module

    if any(isinstance(child, ResumableCheckpointCallback) for child in walk_callbacks(callback)):
        raise ValueError(
            "ResumableCheckpointCallback resumes only learn(), so learn_offline() does not take it. "
            "Use SB3's CheckpointCallback, and continue with load() and add_episodes()."
        )
