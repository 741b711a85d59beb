"""Callbacks that monitor a run without changing it. All can be built from the primitive values of a zoo YAML file."""

import importlib
import os
import random
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import Figure, TensorBoardOutputFormat
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling import validation
from sb3_dueling.algorithm.callback_setup import walk_callbacks
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.evaluation import GreedyEvaluator, check_same_rewards, evaluate_overestimation
from sb3_dueling.plots import get_action_labels, plot_episode
from sb3_dueling.replay import PrioritizedReplayBuffer

TEXT_FORMATS = ("stdout", "log", "json", "csv")  # these support neither figures nor histograms


class ReplayHealthCallback(BaseCallback):
    """
    Logs how concentrated the priorities are, and how old the sampled items are, under ``replay/``.

    :param log_freq: Number of callback calls between logs. Each call is ``n_envs`` steps
    """

    def __init__(self, log_freq: int = 1000) -> None:
        super().__init__()
        self.log_freq = validation.make_integer_check(1)("log_freq", log_freq)

    @property
    def _buffer(self) -> PrioritizedReplayBuffer:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise ValueError(f"ReplayHealthCallback needs a PrioritizedReplayBuffer, not {type(buffer).__name__}.")
        return buffer

    def _init_callback(self) -> None:
        self._last_indices = self._buffer.last_indices
        self._ages: list[np.ndarray] = []
        self._uniform_age_sum = 0.0

    def _on_step(self) -> bool:
        # This step is not stored yet, so the items of the last batch still have their ages and are not overwritten.
        buffer = self._buffer
        if buffer.last_indices is not self._last_indices:
            self._last_indices = buffer.last_indices
            self._ages.append(buffer.ages(buffer.last_indices))
            self._uniform_age_sum += len(buffer.last_indices) * (buffer.n_stored - buffer.n_envs) / 2
        if self.n_calls % self.log_freq == 0 and buffer.n_stored:
            effective_size = buffer.effective_size()
            self.logger.record("replay/size", buffer.n_stored)
            self.logger.record("replay/effective_size", effective_size)
            self.logger.record("replay/effective_share", effective_size / buffer.n_stored)
            if self._uniform_age_sum:
                ages = np.concatenate(self._ages)
                self.logger.record("replay/age_mean", float(ages.mean()))
                self.logger.record("replay/age_ratio", float(ages.sum() / self._uniform_age_sum))
                self.logger.record("replay/ages", ages, exclude=TEXT_FORMATS)
            self._ages = []
            self._uniform_age_sum = 0.0
            _dump_logs(self)
        return True


class _EpisodeCallback(BaseCallback):
    """Runs episodes every ``eval_freq`` calls on ``eval_env``, or that of an ``EvalCallback`` in the same run."""

    model: DuelingDoubleDQN
    _env: VecEnv

    def __init__(self, eval_env: GymEnv | str | None, eval_freq: int, max_steps: int, seed: int | None) -> None:
        super().__init__()
        self.eval_env = eval_env
        self.eval_freq = validation.make_integer_check(1)("eval_freq", eval_freq)
        self.max_steps = validation.make_integer_check(1)("max_steps", max_steps)
        self.seed = validation.make_optional_check(validation.make_integer_check(0))("seed", seed)

    def _init_callback(self) -> None:
        if not isinstance(self.model, DuelingDoubleDQN):
            raise ValueError(f"{type(self).__name__} needs a DuelingDoubleDQN, not {type(self.model).__name__}.")
        self._is_started = False

    def _on_training_start(self) -> None:
        env = self.eval_env
        if env is None:
            callbacks = [*walk_callbacks(self.parent), *walk_callbacks(self.locals.get("callback"))]
            env = next((callback.eval_env for callback in callbacks if isinstance(callback, EvalCallback)), None)
        if env is None:
            raise ValueError(
                f"{type(self).__name__} has `eval_env=None`: pass an env, or also pass an EvalCallback to learn(). "
                "The zoo adds one unless `--eval-freq` is 0 or less."
            )
        with _preserve_global_rng_state():
            self._env = GreedyEvaluator(self.model, env).env
        if _get_env_ids(self._env) & _get_env_ids(self.training_env):
            raise ValueError(f"{type(self).__name__}'s `eval_env={env}` is the training env: create a separate env.")
        self._validate_setup()
        self._is_started = True

    def _on_step(self) -> bool:
        if not self._is_started:  # EvalCallback does not call on_training_start() on its `callback_on_new_best`
            self._on_training_start()
        if self.n_calls % self.eval_freq == 0:
            with _preserve_global_rng_state():
                self._evaluate()
        return True

    @abstractmethod
    def _validate_setup(self) -> None:
        """Raise at the start of training for a configuration that would fail at the first evaluation."""

    @abstractmethod
    def _evaluate(self) -> None:
        """Run episodes on ``_env``, and log the result."""


class OverestimationCallback(_EpisodeCallback):
    """
    Logs the result of ``evaluate_overestimation``, whose arguments it takes, under ``overestimation/``.

    :param eval_env: An env with the wrappers of the training env. By default, that of an ``EvalCallback`` in the same run.
    :param eval_freq: Number of callback calls between evaluations. Each call is ``n_envs`` steps
    """

    def __init__(
        self,
        eval_env: GymEnv | str | None = None,
        eval_freq: int = 10_000,
        n_eval_episodes: int = 5,
        *,
        max_steps: int = 5000,
        past_time_limit: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(eval_env, eval_freq, max_steps, seed)
        self.n_eval_episodes = validation.make_integer_check(1)("n_eval_episodes", n_eval_episodes)
        self.past_time_limit = validation.check_bool("past_time_limit", past_time_limit)

    def _validate_setup(self) -> None:
        check_same_rewards(self.model, self._env)

    def _evaluate(self) -> None:
        result = evaluate_overestimation(
            self.model,
            self._env,
            self.n_eval_episodes,
            max_steps=self.max_steps,
            past_time_limit=self.past_time_limit,
            seed=self.seed,
        )
        for name, value in result._asdict().items():
            self.logger.record(f"overestimation/{name}", value)
        _dump_logs(self)


class EpisodePlotCallback(_EpisodeCallback):
    """
    Logs the figure of ``plot_episode``, whose arguments it takes, to TensorBoard as ``episode/plot``.

    :param eval_env: An env with the wrappers of the training env. By default, that of an ``EvalCallback`` in the same run.
    :param eval_freq: Number of callback calls between plots. Each call is ``n_envs`` steps
    :param save_path: A directory in which each figure is also saved, as ``episode_<steps>_steps.png``
    """

    def __init__(
        self,
        eval_env: GymEnv | str | None = None,
        eval_freq: int = 10_000,
        save_path: str | os.PathLike | None = None,
        *,
        max_steps: int = 1000,
        n_frames: int = 6,
        action_names: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        importlib.import_module("matplotlib")  # if it is missing, fail now and not at the first plot
        super().__init__(eval_env, eval_freq, max_steps, seed)
        self.save_path = None if save_path is None else Path(save_path)
        self.n_frames = validation.make_integer_check(0)("n_frames", n_frames)
        self.action_names = action_names

    def _validate_setup(self) -> None:
        get_action_labels(self.model, self.action_names)
        if self.save_path is not None:
            self.save_path.mkdir(parents=True, exist_ok=True)
        elif not self._has_output():  # no error, since the zoo's -optimize turns TensorBoard off
            warnings.warn(
                "EpisodePlotCallback has no output: `save_path=None`, and `tensorboard_log` is not set.", stacklevel=1
            )

    def _has_output(self) -> bool:
        formats = self.logger.output_formats
        return self.save_path is not None or any(isinstance(writer, TensorBoardOutputFormat) for writer in formats)

    def _evaluate(self) -> None:
        if self._has_output():
            figure = plot_episode(
                self.model,
                self._env,
                self.save_path and self.save_path / f"episode_{self.num_timesteps}_steps.png",
                max_steps=self.max_steps,
                n_frames=self.n_frames,
                action_names=self.action_names,
                seed=self.seed,
            )
            self.logger.record("episode/plot", Figure(figure, close=False), exclude=TEXT_FORMATS)
            _dump_logs(self)


def _dump_logs(callback: BaseCallback) -> None:
    """Write now, as ``EvalCallback`` does, or the values would get the step of the next episode's end."""
    callback.logger.record("time/total_timesteps", callback.num_timesteps, exclude="tensorboard")
    callback.logger.dump(callback.num_timesteps)


def _get_env_ids(env: VecEnv) -> set[int]:
    return {id(instance.unwrapped) for instance in (env, *getattr(env.unwrapped, "envs", ()))}


@contextmanager
def _preserve_global_rng_state() -> Iterator[None]:
    """An evaluation env may use the same global generators as the training env, the buffer or dropout."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with th.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
