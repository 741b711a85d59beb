"""Atari games as one SB3 ``VecEnv``, emulated and preprocessed in ale-py's C++ threads."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_dueling import validation

NATIVE_ENV_KWARGS = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


class AtariVecEnv(VecEnv):
    """
    A faster replacement for ``VecFrameStack(make_atari_env(...), 4)``, with channel-first observations.

    It needs no ``Monitor``: ``info["episode"]`` holds a complete game's unclipped score, and its length in frames.

    :param env_id: A registered Atari id, such as ``"PongNoFrameskip-v4"`` or ``"ALE/Pong-v5"``
    :param n_envs: Number of games run in parallel
    :param seed: Seed for the first reset
    :param monitor_dir: Directory for the ``<rank>.monitor.csv`` files, or None to write none
    :param noop_max: Bound on the random number of no-op frames that start a game
    :param frame_skip: Frames per step, in total
    :param screen_size: Height and width of a frame
    :param n_stack: Frames per observation
    :param terminal_on_life_loss: Whether a lost life ends the episode (the game continues)
    :param fire_on_reset: Whether FIRE replaces the first action of every episode, in games that have a FIRE action
    :param clip_reward: Whether rewards are replaced by their sign
    :param n_threads: Number of emulator threads, by default one per core
    :param env_kwargs: Overrides for the id's ``repeat_action_probability``, ``full_action_space``,
        ``max_num_frames_per_episode``, ``frameskip`` and ``render_mode``.
        The native env cannot render, so with a ``render_mode`` the same preprocessing runs in Python, in one thread.
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        seed: int | None = None,
        *,
        monitor_dir: str | os.PathLike | None = None,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        n_stack: int = 4,
        terminal_on_life_loss: bool = True,
        fire_on_reset: bool = True,
        clip_reward: bool = True,
        n_threads: int = 0,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        n_envs = validation.make_integer_check(1)("n_envs", n_envs)
        noop_max = validation.make_integer_check(0)("noop_max", noop_max)
        frame_skip = validation.make_integer_check(1)("frame_skip", frame_skip)
        screen_size = validation.make_integer_check(1)("screen_size", screen_size)
        n_stack = validation.make_integer_check(1)("n_stack", n_stack)
        n_threads = validation.make_integer_check(0)("n_threads", n_threads)
        ale_kwargs, self.render_mode = _resolve_env_kwargs(env_id, env_kwargs or {}, frame_skip)

        self._vector_env: Any  # an AtariVectorEnv, a SyncVectorEnv, or None after close()
        self._receive: Callable[[], tuple] | None = None  # completes the step that step_async() started
        self.steps_in_background = self.render_mode is None
        if self.steps_in_background:
            self._make_native_env: Callable[[], AtariVectorEnv] = partial(
                AtariVectorEnv,
                num_envs=n_envs,
                num_threads=n_threads,
                autoreset_mode=AutoresetMode.SAME_STEP,
                noop_max=noop_max,
                frameskip=frame_skip,
                img_height=screen_size,
                img_width=screen_size,
                stack_num=n_stack,
                # This class handles these and lives: ALE hides the score, restarts at a lost life and fires only once
                reward_clipping=False,
                use_fire_reset=False,
                **ale_kwargs,
            )
            self._vector_env = self._make_native_env()
            action_names = [action.name for action in self._vector_env.ale.get_action_set()]
        else:

            def make_python_env() -> gym.Env:
                game = gym.make(env_id, frameskip=1, render_mode=self.render_mode, **ale_kwargs)
                game = AtariPreprocessing(game, noop_max, frame_skip, screen_size)
                return FrameStackObservation(game, n_stack, padding_type="zero")

            self._vector_env = SyncVectorEnv([make_python_env] * n_envs, autoreset_mode=AutoresetMode.SAME_STEP)
            action_names = self._vector_env.call("get_action_meanings")[0]
        super().__init__(n_envs, self._vector_env.single_observation_space, self._vector_env.single_action_space)

        self.n_stack = n_stack
        self.terminal_on_life_loss = terminal_on_life_loss
        self.clip_reward = clip_reward
        self._n_actions = len(action_names)
        self._fire_action = action_names.index("FIRE") if fire_on_reset and "FIRE" in action_names else None
        self._needs_reset = True
        self._is_stepping = False
        self._scores = np.zeros(n_envs)
        self._episode_steps = np.zeros(n_envs, dtype=np.int64)

        self.t_start = time.time()
        header: dict[str, float | str] = {"t_start": self.t_start, "env_id": env_id}
        paths = [] if monitor_dir is None else [os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}") for rank in range(n_envs)]
        self._results_writers = [ResultsWriter(path, header) for path in paths]

        self.seed(None if seed is None else int(seed))
        self.action_space.seed(self._get_ale_seed())

    def reset(self) -> np.ndarray:
        """Start a new game in every env, regardless of the remaining lives."""
        if any(self._options):
            raise ValueError(f"Atari games take no reset options, got `options={self._options}`")
        self._needs_reset = True
        self._discard_pending_step()
        if self._is_stepping and self.steps_in_background:
            # A step was interrupted, perhaps between ALE's send and receive. A reset on top of a running step can crash
            # the process, and waiting for one that is not running hangs it, so these emulators are replaced.
            self._vector_env = self._make_native_env()
        self._is_stepping = False
        observations, self._last_ale_info = self._vector_env.reset(seed=self._get_ale_seed())
        self._reset_seeds()
        self._scores[:] = 0
        self._episode_steps[:] = 0
        self._needs_reset = False
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        if self._needs_reset:
            raise RuntimeError("AtariVecEnv cannot step before reset() or after close()")
        if self._is_stepping:
            raise RuntimeError("AtariVecEnv was interrupted in a step: call step_wait() after each step_async(), or reset()")
        actions = np.asarray(actions)
        # ALE does not raise on an action out of range: it hangs
        has_valid_format = actions.shape == (self.num_envs,) and actions.dtype.kind in "iu"
        if not has_valid_format or actions.min() < 0 or actions.max() >= self._n_actions:
            raise ValueError(f"`actions={actions!r}` must be {self.num_envs} integer actions from 0 to {self._n_actions - 1}")
        actions = actions.astype(np.int64)
        if self._fire_action is not None:
            actions[self._episode_steps == 0] = self._fire_action
        self._is_stepping = True
        if self.steps_in_background:
            self._vector_env.send(actions)
            self._receive = self._vector_env.recv
        else:
            self._receive = partial(self._vector_env.step, actions)

    def step_wait(self) -> VecEnvStepReturn:
        receive = self._receive
        self._receive = None
        if receive is None:  # ALE would hang
            raise RuntimeError("AtariVecEnv has no step to wait for: call step_async() first")
        # Every array is new. Where a game has ended, the observation and status already describe the next one
        observations, rewards, terminated, truncated, ale_info = receive()
        lives = ale_info["lives"]
        game_over = terminated | truncated
        dones = game_over
        if self.terminal_on_life_loss:
            dones = game_over | ((lives > 0) & (lives < self._last_ale_info["lives"]))
        self._scores += rewards
        self._episode_steps += 1

        infos: list[dict[str, Any]] = [{"lives": count, "TimeLimit.truncated": False} for count in lives.tolist()]
        for rank in dones.nonzero()[0].tolist():
            terminal_observation = (ale_info["final_obs"] if game_over[rank] else observations)[rank].copy()
            self._zero_earlier_frames(terminal_observation, rank)
            infos[rank]["terminal_observation"] = terminal_observation
            self._episode_steps[rank] = 0
            if game_over[rank]:
                infos[rank]["TimeLimit.truncated"] = not terminated[rank]
                infos[rank]["episode"] = self._write_monitor_record(rank, ale_info)
        for rank in (self._episode_steps < self.n_stack - 1).nonzero()[0].tolist():
            self._zero_earlier_frames(observations[rank], rank)

        self._last_ale_info = ale_info
        self._is_stepping = False
        return observations, (np.sign(rewards) if self.clip_reward else rewards).astype(np.float32), dones, infos

    def _discard_pending_step(self) -> None:
        """Wait for a pending step and discard its result, as needed after Ctrl-C in an update."""
        receive = self._receive
        self._receive = None
        if receive:
            receive()
            self._is_stepping = False

    def _zero_earlier_frames(self, stack: np.ndarray, rank: int) -> None:
        """Zero the frames from before this episode, as ``VecFrameStack`` does. ALE's stack continues across lives."""
        stack[: -(self._episode_steps[rank] + 1)] = 0

    def _write_monitor_record(self, rank: int, ale_info: dict[str, np.ndarray]) -> dict[str, float]:
        """Log the game that has just ended and return its ``Monitor`` record."""
        start_frame = self._last_ale_info["frame_number"][rank] - self._last_ale_info["episode_frame_number"][rank]
        end_frame = ale_info["frame_number"][rank] - ale_info["episode_frame_number"][rank]
        record = {"r": float(self._scores[rank]), "l": int(end_frame - start_frame), "t": round(time.time() - self.t_start, 6)}
        self._scores[rank] = 0
        if self._results_writers:
            self._results_writers[rank].write_row(record)
        return record

    def _get_ale_seed(self) -> int | None:
        """Return the pending seed, reduced so that it is still a non-negative int32 after ALE adds each env's rank."""
        seed = self._seeds[0]
        return None if seed is None else int(seed) % (2**31 - self.num_envs)

    def close(self) -> None:
        for writer in self._results_writers:
            writer.close()
        self._discard_pending_step()
        self._needs_reset = True
        self._is_stepping = False
        self._vector_env = None  # ALE's threads stop only when it is freed

    def render(self, mode: str | None = None) -> np.ndarray | None:
        # In "human" mode the emulator draws its own window at every frame
        return None if self.render_mode == "human" else super().render(mode)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._vector_env.render()

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # Makes evaluate_policy() read info["episode"] instead of adding up clipped rewards life by life
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"AtariVecEnv holds no Gymnasium envs to set {attr_name!r} on")

    def env_method(self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any) -> list:
        raise NotImplementedError(f"AtariVecEnv holds no Gymnasium envs to call {method_name!r} on")


def wrap_game(env: gym.Env, **kwargs: Any) -> AtariWrapper:
    """
    SB3's ``AtariWrapper``, with ``frame_skip`` as the total: alone, it multiplies the frameskip of ids like ``ALE/Pong-v5``.
    It is for the YAML key ``env_wrapper``, which all of the zoo's commands apply, whereas some ignore ``env_kwargs``.

    :param env: An Atari game
    :param kwargs: Keyword arguments of ``AtariWrapper``
    """
    env.unwrapped._frameskip = 1  # type: ignore[attr-defined]  # ALE has no public way to change it
    return AtariWrapper(env, **kwargs)


def make_native(venv: VecEnv, env_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> AtariVecEnv:
    """
    Close the zoo's Atari envs and return an ``AtariVecEnv`` instead. It is for the YAML key ``vec_env_wrapper``.

    :param venv: Unwrapped games, which provide the id, its settings, the number of envs, the seed and the log directory
    :param env_kwargs: Overrides for the settings of those games
    :param kwargs: Other keyword arguments of ``AtariVecEnv``
    """
    venv.close()
    if not isinstance(venv, DummyVecEnv):
        raise ValueError(
            f"make_native replaces a DummyVecEnv, not a {type(venv).__name__}: list it first under `vec_env_wrapper`, "
            "train without `--vec-env subproc`, and enjoy or record with `--n-envs 1`"
        )
    monitor = venv.envs[0]
    if not isinstance(monitor, Monitor):
        raise ValueError(f"make_native does its own preprocessing and would drop {monitor}: remove `env_wrapper`")
    if monitor.info_keywords or monitor.reset_keywords:
        raise ValueError(
            f"make_native cannot log the Monitor columns {[*monitor.info_keywords, *monitor.reset_keywords]}: "
            "remove `monitor_kwargs`"
        )
    spec = monitor.spec
    writer = monitor.results_writer
    if spec is None or spec.max_episode_steps is not None:
        raise ValueError(
            "make_native needs a registered Atari id, with `max_num_frames_per_episode` as its only time limit, "
            f"got `id={spec and spec.id!r}` and `max_episode_steps={spec and spec.max_episode_steps}`"
        )
    return AtariVecEnv(
        spec.id,
        venv.num_envs,
        venv._seeds[0],
        monitor_dir=None if writer is None else os.path.dirname(writer.file_handler.name),
        env_kwargs=spec.kwargs | (env_kwargs or {}),
        **kwargs,
    )


def _resolve_env_kwargs(env_id: str, env_kwargs: dict[str, Any], frame_skip: int) -> tuple[dict[str, Any], str | None]:
    """Return the emulator's arguments and the render mode, and reject settings that the native env does not support."""
    spec = gym.spec(env_id)
    if spec.entry_point != "ale_py.env:AtariEnv":
        raise ValueError(f"`env_id={env_id!r}` is not one of ale-py's Atari games")
    settings = spec.kwargs | env_kwargs
    render_mode = settings.pop("render_mode", None)
    env_frame_skip = settings.pop("frameskip")
    if env_frame_skip not in (1, frame_skip):
        raise ValueError(
            f"{env_id!r} has frameskip={env_frame_skip}, which conflicts with frame_skip={frame_skip}: "
            "use a NoFrameskip id or env_kwargs=dict(frameskip=1)"
        )
    if unsupported := sorted(settings.keys() - NATIVE_ENV_KWARGS):
        raise ValueError(f"The native Atari env does not support the env_kwargs {unsupported}")
    settings["repeat_action_probability"] = validation.check_fraction(
        "repeat_action_probability", settings["repeat_action_probability"]
    )
    max_frames = settings["max_num_frames_per_episode"]
    if not isinstance(max_frames, int | np.integer) or max_frames < 1:
        validation.raise_invalid_value("max_num_frames_per_episode", max_frames, "an int, 1 or more")
    return settings, render_mode
