"""Reads and validates action masks from an env's ``action_masks()`` method, its observation or its info."""

import math
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.nesting import SEPARATOR, list_children
from sb3_dueling.spaces import get_part, get_subspaces
from sb3_dueling.type_aliases import Observations
from sb3_dueling.vec_envs import (
    FINAL_MASK,
    TIME_LIMIT,
    GymnasiumVecEnv,
    call_in_each_env,
    get_reset_infos,
    list_layers,
    unwrap_vec_env,
)

type Infos = Sequence[dict[str, Any]]

MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "action_masks")
AMBIGUOUS_KEY = "mask"  # it may also flag padding or visited items
_MISSING_MASKS_HINT = "Pass `action_masks`, or make sb3_dueling.masks.VecMaskedObservations the env's outermost wrapper."
_MASK_FORMAT_HINT = (
    "A mask is True or 1 for a legal action, and False or 0 for any other. For an additive one, pass `mask == 0`."
)


def _supports_has_attr(env: VecEnv) -> bool:
    return isinstance(unwrap_vec_env(env), DummyVecEnv | SubprocVecEnv | GymnasiumVecEnv)


def _has_attribute(env: VecEnv, name: str) -> bool:
    return _supports_has_attr(env) and env.has_attr(name)


def has_action_masks(env: VecEnv) -> bool:
    """Return whether ``env`` has an ``action_masks`` method."""
    return has_env_attribute(env, "action_masks")


def has_env_attribute(env: VecEnv, name: str) -> bool:
    if _supports_has_attr(env):
        return env.has_attr(name)
    try:  # other VecEnvs often implement get_attr only in part
        return any(value is not None for value in env.get_attr(name) or ())
    except (AttributeError, NotImplementedError, LookupError):
        return False


def find_mask_key(container: object) -> str | None:
    """Return the key of the mask in a dict of spaces, observations or infos."""
    return next((key for key in MASK_KEYS if key in container), None) if isinstance(container, dict) else None


def has_mask_key(space: gym.Space) -> bool:
    return find_mask_key(get_subspaces(space)) is not None


def check_not_normalized(normalizer: VecNormalize | None) -> None:
    for key in MASK_KEYS:
        if normalizer and normalizer.norm_obs and key in (normalizer.norm_obs_keys or ()):
            raise ValueError(
                f"VecNormalize would normalize observation[{key!r}]: remove it from norm_obs_keys={normalizer.norm_obs_keys}."
            )


def select_latest_masks[T: (np.ndarray, th.Tensor)](observations: T | Mapping[str, T], actions: ActionEncoding) -> T:
    """Return the masks in a batch of ``Dict`` observations. In a stack of frames, the latest is the last."""
    masks = get_part(observations, find_mask_key(observations))
    masks = masks.reshape(masks.shape[0], -1)
    return masks if masks.shape[1] % actions.n_choices else masks[:, -actions.n_choices :]


def to_boolean_masks(masks: ArrayLike, n_rows: int, actions: ActionEncoding) -> np.ndarray:
    """Return shape (n_rows, n_choices). Additive masks are rejected, since a row of zeros could mean all actions or none."""
    masks = np.array(masks, ndmin=2)
    if masks.dtype.kind in "if" and not (is_valid := (masks >= 0) & (masks < np.inf)).all():
        raise ValueError(f"`action_masks` contains {masks[~is_valid][0]}. {_MASK_FORMAT_HINT}")
    if masks.shape != (n_rows, actions.n_choices):
        if masks.shape != (1, actions.n_choices):
            raise ValueError(
                f"`action_masks` has shape {masks.shape}, expected {(n_rows, actions.n_choices)}: one flag per choice, "
                "concatenated over the parts of an action. To ignore an env's masks, pass `use_masking=False`."
            )
        masks = masks.repeat(n_rows, axis=0)
    return masks.astype(bool, copy=False)


def has_legal_action(masks: np.ndarray, actions: ActionEncoding) -> np.ndarray:
    """Return whether each part has a legal choice, with shape (rows, parts)."""
    return np.logical_or.reduceat(masks, actions.part_offsets, axis=1)


def validate_masks(
    masks: ArrayLike, n_rows: int, actions: ActionEncoding, may_be_terminal: ArrayLike | None = None
) -> np.ndarray:
    """
    Return boolean masks of shape (n_rows, n_choices) with a legal action in each row. A single row is broadcast.

    :param may_be_terminal: The rows that may be terminal states. If one has no legal action, it allows all.
    """
    masks = to_boolean_masks(concatenate_parts(masks) if type(masks) is tuple and n_rows == 1 else masks, n_rows, actions)
    has_legal_choice = has_legal_action(masks, actions)
    if np.count_nonzero(has_legal_choice) == has_legal_choice.size:
        return masks
    is_exempt = np.reshape(False if may_be_terminal is None else may_be_terminal, (-1, 1)).astype(bool)
    for row, part in np.argwhere(~has_legal_choice & ~is_exempt):
        raise ValueError(
            f"The action mask of env {row} allows no action{'' if actions.is_discrete else f' in part {part}'}. Terminate "
            "the episode in such a state, or allow an action. To pass predict() the final observation of an episode, "
            f"flag its row in `episode_start`. {_MASK_FORMAT_HINT}"
        )
    return masks | ~has_legal_choice.all(1, keepdims=True)


@dataclass
class MaskState:
    """Determines the source of the masks in ``predict``. A model and its policy share one instance."""

    use_masking: bool = True  # mirrors the model's setting
    used_masks: bool = False
    used_method: bool = False  # whether those came from ``action_masks()``

    def state_dict(self) -> dict[str, bool]:
        return dict(used_masks=self.used_masks, used_method=self.used_method)

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self.used_masks = state["used_masks"]
        self.used_method = state["used_method"]

    def reads_observation(self, space: gym.Space, actions: ActionEncoding) -> bool:
        subspaces = get_subspaces(space)
        if not self.use_masking or (key := find_mask_key(subspaces)) is None:
            return False
        # Training with the method has not verified the layout of a stack.
        return not self.used_method or math.prod(subspaces[key].shape or ()) == actions.n_choices

    def find_masks(
        self,
        action_masks: ArrayLike | None,
        observation: object,
        batch: VecEnvObs,
        n_rows: int,
        episode_start: ArrayLike | None,
        space: gym.Space,
        actions: ActionEncoding,
    ) -> np.ndarray | None:
        """Return the masks for a call of ``predict``, whose ``observation`` has been converted to ``batch``."""
        if action_masks is None and self.use_masking:
            action_masks = get_attached_masks(observation)
            if action_masks is None and isinstance(batch, dict) and self.reads_observation(space, actions):
                action_masks = select_latest_masks(batch, actions)
            if action_masks is None and self.used_masks:
                self._raise_or_warn_missing_masks()
        # After an episode's end, a vector env that resets in the next step returns the terminal observation.
        return None if action_masks is None else validate_masks(action_masks, n_rows, actions, episode_start)

    def _raise_or_warn_missing_masks(self) -> None:
        if self.used_method:  # the Q-values of illegal actions are untrained
            raise ValueError(
                "This model was trained with the env's action_masks(), but predict() got `action_masks=None`. "
                f"{_MISSING_MASKS_HINT} To allow illegal actions, set `model.use_masking = False`."
            )
        warnings.warn(
            "This model was trained with action masks, but `action_masks` is None, so its actions may be illegal. "
            + _MISSING_MASKS_HINT,
            stacklevel=4,
        )


def concatenate_parts(mask: ArrayLike) -> ArrayLike:
    """Flatten Gymnasium's mask format for ``MultiDiscrete`` spaces, a tuple with one array per part."""
    return np.concatenate(mask, axis=None) if isinstance(mask, tuple | list) and np.ndim(mask[0]) else mask


class MaskReader:
    """Reads masks from a VecEnv's method, else its observations, else its infos, where they may start at any step."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.actions = ActionEncoding(env.action_space)
        self._base_env = unwrap_vec_env(env)
        self.source = "method" if has_action_masks(env) else None
        if not self.source and has_mask_key(env.observation_space):
            self.source = "observation"
        self.key = find_mask_key(get_subspaces(env.observation_space))  # of the observation, or later of the info
        self.needs_read = True  # False once a step has had no masks
        # Other vector envs, such as SuperSuit's, return the reset info instead of the final step's.
        self._keeps_reset_infos = isinstance(self._base_env, VecEnv)

    def read(self, observations: VecEnvObs, done_indices: Sequence[int] = (), infos: Infos | None = None) -> np.ndarray | None:
        """Return validated masks after a reset, or after the step that returned ``infos``. Pass unnormalized observations."""
        masks = self.read_unvalidated(observations, done_indices, infos)
        return None if masks is None else validate_masks(masks, self.env.num_envs, self.actions)

    def read_unvalidated(
        self, observations: VecEnvObs, done_indices: Sequence[int] = (), infos: Infos | None = None
    ) -> ArrayLike | None:
        """Return the masks as the env reports them, or None if it has none."""
        masks: np.ndarray | list
        if self.source == "method":
            masks = [concatenate_parts(mask) for mask in self.env.env_method("action_masks")]
        elif self.source == "observation":
            assert isinstance(observations, dict)
            masks = select_latest_masks(observations, self.actions)
        else:
            is_step = infos is not None
            infos = get_reset_infos(self.env) if infos is None else list(infos)
            for index in done_indices if self._keeps_reset_infos else ():
                infos[index] = self._base_env.reset_infos[index]
            self.key = self.key or next(filter(None, map(find_mask_key, infos)), None)
            self.needs_read = bool(self.key) or not is_step
            if self.key is None:
                return None
            self.source = "info"
            masks = [self._read_info_mask(info) for info in infos]
        if isinstance(self._base_env, GymnasiumVecEnv):  # an env with a pending reset ignores its action
            masks = np.array(masks)
            masks[self._base_env.is_reset_pending] = True
        return masks

    def _read_info_mask(self, info: dict[str, Any]) -> ArrayLike:
        mask = info.get(self.key) if self.key else None
        return np.ones(self.actions.n_choices, bool) if mask is None else concatenate_parts(mask)

    def attach_masks(self, observations: VecEnvObs, done_indices: Sequence[int] = (), infos: Infos | None = None) -> VecEnvObs:
        """Return a view of ``observations`` with the attribute ``action_masks``, which ``predict`` reads."""
        masks = self.read_unvalidated(observations, done_indices, infos)
        if masks is None:
            return observations
        view: _MaskedArray | _MaskedDict | _MaskedTuple
        if isinstance(observations, np.ndarray):
            view = observations.view(_MaskedArray)
        else:
            view = _MaskedDict(observations) if isinstance(observations, dict) else _MaskedTuple(observations)
        view.action_masks = masks
        return view

    def describe_source(self) -> str:
        if self.source == "method":
            return "action_masks()"
        return f"{self.source}[{self.key!r}]" if self.source else "none found at reset"

    def compute_next_masks(
        self, masks: np.ndarray, next_obs: Observations, done_indices: list[int], infos: Infos
    ) -> np.ndarray:
        """Return the masks of ``next_obs``. For the envs in ``done_indices``, ``masks`` is of the next episode."""
        masks = masks.copy() if done_indices else masks
        for index in done_indices:
            masks[index] = True  # a terminal state is not bootstrapped
            if infos[index].get(TIME_LIMIT):
                final_mask = to_boolean_masks(np.ravel(self._read_final_mask(next_obs, index, infos[index])), 1, self.actions)
                if has_legal_action(final_mask, self.actions).all():
                    masks[index] = final_mask[0]
                else:
                    infos[index][TIME_LIMIT] = False  # a state with no legal action is terminal
        return masks

    def _read_final_mask(self, next_obs: Observations, index: int, info: dict[str, Any]) -> ArrayLike:
        if self.source == "observation":
            return select_latest_masks(next_obs, self.actions)[index]
        if self.source == "info":
            return self._read_info_mask(info if self._keeps_reset_infos else {})
        if FINAL_MASK not in info:
            raise ValueError(f"Env {index} has action masks and was truncated, so its info must contain {FINAL_MASK!r}.")
        return concatenate_parts(info[FINAL_MASK])

    def record_final_masks(self) -> None:
        """Make each env preserve its mask on truncation, before the VecEnv resets it."""
        if self.source == "method" and isinstance(self._base_env, GymnasiumVecEnv):
            self._base_env.record_final_masks = True
        call_in_each_env(self.env, _wrap_step)

    def check_stacking(self) -> None:
        """Raise if the observation holds several masks, unless the env's wrappers stack them with the latest last."""
        if self.source != "observation":
            return
        shape = get_subspaces(self.env.observation_space)[self.key].shape or ()
        n_frames = 1
        for layer in list_layers(self.env):
            if isinstance(layer, VecFrameStack):
                stack = layer.stacked_obs.sub_stacked_observations[str(self.key)]
                is_contiguous = stack.channels_first or math.prod(stack.stacked_shape[:-1]) == 1
                n_frames *= stack.n_stack if is_contiguous else 1
        if math.prod(shape) > n_frames * self.actions.n_choices and _has_attribute(self.env, "stack_size"):
            n_frames *= self.env.get_attr("stack_size")[0]  # Gymnasium's FrameStackObservation
        if math.prod(shape) != n_frames * self.actions.n_choices:
            raise ValueError(
                f"observation[{self.key!r}] has shape {shape}, expected {self.actions.n_choices} flags: one per choice, "
                "concatenated over the parts of an action. To stack frames, give the mask one axis and use VecFrameStack "
                "or FrameStackObservation. If it is not an action mask, rename it."
            )

    def check_no_unread_masks(self) -> None:
        """For an env in which no masks were found after a reset: raise if a space or an info holds a mask-like value."""
        wrapped_spaces = [getattr(layer, "single_observation_space", None) for layer in list_layers(self.env)]
        if _has_attribute(self.env, "observation"):  # the method of an ObservationWrapper
            wrapped_spaces += next(iter(call_in_each_env(self.env, _list_observation_spaces)), [])
        paths = [
            path
            for space in (self.env.observation_space, *wrapped_spaces)
            for path in _list_mask_paths(space, "observation", self.actions.n_choices)
        ]
        for info in get_reset_infos(self.env):
            if isinstance(info, dict) and _is_mask_like(info.get(AMBIGUOUS_KEY), self.actions.n_choices):
                paths.append(f"info[{AMBIGUOUS_KEY!r}]")
        if paths:
            raise ValueError(
                f"The env's {paths[0]} looks like an action mask, but it has another key or a wrapper such as "
                f"FlattenObservation hides it. If it is one, return it under the top-level key {MASK_KEY!r} of the wrapped "
                "env's observation or info, or from a method action_masks(). If not, pass `use_masking=False`."
            )


def _list_observation_spaces(env: gym.Env) -> list[gym.Space | None]:
    return [getattr(layer, "observation_space", None) for layer in list_layers(env)]


def _list_mask_paths(space: gym.Space | None, path: str, n_choices: int) -> list[str]:
    """Return the paths in a nested space that may hold an action mask."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return []
    paths = []
    for key, child in list_children(space):
        shape = child.shape or ()
        name = str(key).rpartition(SEPARATOR)[2]  # a flattened key is a path
        if name in MASK_KEYS or (name == AMBIGUOUS_KEY and shape and math.prod(shape) == n_choices):
            paths.append(f"{path}[{key!r}]")
        paths += _list_mask_paths(child, f"{path}[{key!r}]", n_choices)
    return paths


def _is_mask_like(value: object, n_choices: int) -> bool:
    if not isinstance(value, np.ndarray | list | tuple) or not np.size(np.asarray(value, object)):
        return False
    flags = np.ravel(concatenate_parts(value))
    return len(flags) == n_choices and bool(np.isin(flags, (0, 1)).all())


def _wrap_step(env: gym.Env) -> None:
    if not isinstance(env.step, _StepWithFinalMask):
        env.step = _StepWithFinalMask(env)  # type: ignore[method-assign]


class _StepWithFinalMask:
    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.step = env.step

    def __call__(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.step(action)
        if truncated and not terminated:
            # The env may overwrite its arrays in reset(), which a worker calls before it sends this result.
            observation = deepcopy(observation)
            info = {key: deepcopy(value) if key in MASK_KEYS else value for key, value in info.items()}
            if self.env.has_wrapper_attr("action_masks"):
                info[FINAL_MASK] = np.array(concatenate_parts(self.env.get_wrapper_attr("action_masks")()))
        return observation, reward, terminated, truncated, info


class _MasksMixin:
    action_masks: ArrayLike | None = None


class _MaskedArray(_MasksMixin, np.ndarray):
    pass


class _MaskedDict(_MasksMixin, dict):
    pass


class _MaskedTuple(_MasksMixin, tuple):
    pass


def get_attached_masks(observations: object) -> ArrayLike | None:
    """Return the masks that ``VecMaskedObservations`` attached to ``observations``, if any."""
    return observations.action_masks if isinstance(observations, _MasksMixin) else None


class VecMaskedObservations(VecEnvWrapper):
    """
    Attaches the action masks to each batch of observations, where ``DuelingDoubleDQN.predict`` finds them.
    This applies masks in loops that do not pass them, such as SB3's ``evaluate_policy``. Make it the outermost wrapper.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._reader = MaskReader(venv)

    def reset(self) -> VecEnvObs:
        return self._reader.attach_masks(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        return self.attach_masks(self.venv.step_wait())

    def attach_masks(self, step_result: VecEnvStepReturn) -> VecEnvStepReturn:
        observations, rewards, dones, infos = step_result
        return self._reader.attach_masks(observations, dones.nonzero()[0].tolist(), infos), rewards, dones, infos
