"""Converts the training envs' step results to transitions in the replay buffer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_dueling import masks, validation
from sb3_dueling.batch import map_arrays
from sb3_dueling.history import History, State
from sb3_dueling.replay.adapter import Replay
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.spaces import check_finite, split_parts
from sb3_dueling.type_aliases import Observations
from sb3_dueling.vec_envs import GymnasiumVecEnv, get_reset_infos, patch_vec_env, unwrap_vec_env


class RolloutCollector:
    """Holds the envs' current masks and histories, and the position in the rollout."""

    def __init__(self) -> None:
        self.rollout_progress = 0, 0  # the steps and episodes of an unfinished rollout
        self.n_updates_due = 0  # the last rollout's updates, if they are deferred to the next env step
        self.masks: np.ndarray | None = None
        self.mask_state = masks.MaskState()
        self.history: History | None = None
        self.history_state: State | None = None  # the steps before the current observations, without VecNormalize
        self.steps_in_background = False  # whether the envs run between step_async() and step_wait()
        self.deferred_callbacks: list[Callable[[], None]] = []  # each is called once, before the next env step
        self.exit_stack: ExitStack | None = None  # exists while learn() runs
        self._mask_reader: masks.MaskReader | None = None
        self._step_normalized: Callable[..., VecEnvStepReturn] | None = None
        self._has_reset_steps = False  # whether an env spends a step on its reset
        self._last_reset_infos: list[dict] = []  # at the end of the last learn() call

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(deferred_callbacks=[], exit_stack=None)

    @property
    def is_running(self) -> bool:
        return self.exit_stack is not None

    @property
    def mask_source(self) -> str | None:
        return self._mask_reader.source if self._mask_reader else None

    def describe_mask_source(self) -> str:
        return self._mask_reader.describe_source() if self._mask_reader else "ignored, as use_masking=False"

    @property
    def columns(self) -> list[str]:
        """The optional columns of the replay buffer that the collector writes."""
        return ["masks", "next_masks"] * (self.masks is not None) + ["skipped"] * self._has_reset_steps

    @contextmanager
    def run(self, env: VecEnv) -> Iterator[None]:
        try:
            with patch_vec_env(env), ExitStack() as self.exit_stack:
                yield
        finally:
            self.exit_stack = None
            self._last_reset_infos = get_reset_infos(env)
            self.n_updates_due = 0

    def attach(self, env: VecEnv, use_masking: bool, accelerate: bool) -> None:
        """Validate the env, and determine which columns its transitions need."""
        _check_wrappers(env)
        self.rollout_progress = 0, 0
        self.deferred_callbacks = []
        self._env = env
        self._normalizer = unwrap_vec_normalize(env)
        self._step_normalized = None
        if accelerate and self._normalizer is not None:
            from sb3_dueling.collection.normalized_step import step_normalized  # deferred: predict() does not need Numba

            self._step_normalized = step_normalized
        self._base_env = unwrap_vec_env(env)
        self._has_reset_steps = isinstance(self._base_env, GymnasiumVecEnv) and self._base_env.has_reset_steps
        # Calling step_async() and step_wait() would bypass a wrapper's own step().
        overrides_step = getattr(env.step, "__func__", None) is not VecEnv.step
        self.steps_in_background = getattr(self._base_env, "steps_in_background", False) and not overrides_step
        if not use_masking:
            self._mask_reader = None
            self.masks = None
        elif not (self._mask_reader and self._mask_reader.env is env and self._mask_reader.source):
            masks.check_not_normalized(self._normalizer)
            self.masks = None
            self._mask_reader = None  # a rejected env must be rejected again
            reader = masks.MaskReader(env)
            reader.check_stacking()
            self._mask_reader = reader

    def needs_reset(self) -> bool:
        """Whether the attached env cannot continue from the model's last observation."""
        was_reset_externally = any(map(is_not, self._last_reset_infos, get_reset_infos(self._env)))
        # Masks from an info dict are not saved with a model.
        lacks_masks = self.mask_state.used_masks and self._mask_reader is not None and not self._mask_reader.source
        lacks_history = self.history is not None and self.history_state is None
        return was_reset_externally or lacks_masks or lacks_history

    def restart_history(self, raw_obs: Observations) -> None:
        self.history_state = self.history.start(raw_obs) if self.history else None

    def get_policy_state(self) -> State | None:
        """Return the ``state`` for ``predict``. It is normalized with the current statistics, as replayed histories are."""
        if self.history and self.history_state and self._normalizer:
            return self.history.map_observations(self._normalizer.normalize_obs, self.history_state)
        return self.history_state

    def attach_history(self, raw_obs: Observations) -> Observations:
        """Return the arrays that identify each env's state, for the visit counts of exploration."""
        return (
            raw_obs
            if self.history_state is None
            else {str(index): part for index, part in enumerate((*split_parts(raw_obs).values(), *self.history_state))}
        )

    def read_masks(self, raw_obs: Observations, is_reset: bool) -> None:
        # In the middle of an episode, the last info is not available.
        if (reader := self._mask_reader) and (is_reset or reader.source in ("method", "observation")):
            self.masks = reader.read(raw_obs)
            if self.masks is None:
                reader.check_no_unread_masks()
            else:
                reader.record_final_masks()
        self.mask_state.used_masks = self.masks is not None
        self.mask_state.used_method = self.mask_source == "method"

    def step(self, env: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
        return self._step_normalized(env, actions) if self._step_normalized else env.step(actions)

    def step_concurrently(self, function: Callable[[], None], env: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
        """Step the envs and call ``function``. They overlap if ``steps_in_background``, or if ``function`` is async."""
        if not self.steps_in_background:
            function()
            return self.step(env, actions)
        env.step_async(actions)
        function()
        return env.step_wait()

    def store(
        self,
        replay: Replay,
        raw_obs: Observations,
        actions: np.ndarray,
        new_obs: Observations,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> Observations:
        """Store a step without ``VecNormalize``'s transform, and return the unnormalized new observations."""
        if self._normalizer is not None:
            new_obs = self._normalizer.old_obs
            rewards = self._normalizer.old_reward
        reader = self._mask_reader
        info = infos[0]
        needs_masks = reader is not None and (reader.needs_read or masks.MASK_KEY in info)
        needs_columns = needs_masks or self._has_reset_steps or self.history or TURN_PASSED in info
        if not needs_columns and replay.try_append(raw_obs, new_obs, actions, rewards, dones):
            return new_obs
        check_finite("observation", new_obs)
        check_finite("reward", rewards)
        done_indices = dones.nonzero()[0].tolist()
        next_obs = self._insert_final_observations(new_obs, done_indices, infos) if done_indices else new_obs
        columns: dict[str, ArrayLike] = {}
        if reader and needs_masks:
            previous_masks = self.masks
            self.masks = reader.read(new_obs, done_indices, infos)
            if self.masks is not None:
                if previous_masks is None:
                    self.mask_state.used_masks = True
                    reader.record_final_masks()
                columns["masks"] = True if previous_masks is None else previous_masks
                columns["next_masks"] = reader.compute_next_masks(self.masks, next_obs, done_indices, infos)
        if self._has_reset_steps:
            columns["skipped"] = self._base_env.is_reset_step
        if TURN_PASSED in info:
            if self.history:
                requirement = "1 in self-play, where a history would show each player the other's observations"
                validation.raise_invalid_value("history_length", self.history.length, requirement)
            columns[TURN_PASSED] = [info[TURN_PASSED] for info in infos]
        replay.store(raw_obs, next_obs, actions, rewards, dones, infos, **columns)
        if self.history and self.history_state:
            self.history_state = self.history.advance(self.history_state, raw_obs, actions)
            if done_indices or self._has_reset_steps:
                episode_starts = np.logical_or(dones, columns.get("skipped", False))
                self.history_state = self.history.restart(self.history_state, new_obs, episode_starts)
        return new_obs

    def _insert_final_observations(
        self, raw_obs: Observations, done_indices: list[int], infos: list[dict[str, Any]]
    ) -> Observations:
        """A VecEnv resets automatically, so the last observation of an episode is only in its info."""
        next_obs = map_arrays(np.ndarray.copy, raw_obs)
        for index in done_indices:
            final_obs = infos[index].get("terminal_observation")
            if final_obs is not None:
                if self._normalizer is not None:
                    final_obs = self._normalizer.unnormalize_obs(final_obs)
                map_arrays(partial(_set_row, index), next_obs, final_obs)
        check_finite("final observation", next_obs)
        return next_obs

    def state_dict(self) -> dict[str, int]:
        n_steps, n_episodes = self.rollout_progress
        return dict(n_steps=n_steps, n_episodes=n_episodes, n_updates_due=self.n_updates_due)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.rollout_progress = state["n_steps"], state["n_episodes"]
        self.n_updates_due = state["n_updates_due"]


def _check_wrappers(env: VecEnv) -> None:
    """The buffer stores the inputs of ``VecNormalize``, so no outer wrapper may change the observations."""
    outermost_env = env
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize) and env.observation_space != outermost_env.observation_space:
            raise ValueError(
                f"{type(outermost_env).__name__} changes the observations after VecNormalize; replay cannot reproduce that. "
                "Make VecNormalize the outermost wrapper (after VecFrameStack and VecTransposeImage). In a zoo file, drop "
                "`normalize`, or stack with `env_wrapper: gymnasium.wrappers.FrameStackObservation` in place of `frame_stack`."
            )
        env = env.venv


def _set_row(index: int, array: np.ndarray, row: ArrayLike) -> None:
    # VecNormalize returns integers as floats with rounding errors, which SB3 would truncate.
    array[index] = np.rint(row) if array.dtype.kind in "iub" and np.asarray(row).dtype.kind == "f" else row
