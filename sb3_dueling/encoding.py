"""Converts the env's observations, and their history, to the inputs of the Q-network."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, overload

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.arrays import convert_like, get_array_module
from sb3_dueling.batch import get_torch_dtype
from sb3_dueling.history import History, State
from sb3_dueling.networks import ImageScaler
from sb3_dueling.networks.boards import has_channels_first, is_board
from sb3_dueling.spaces import (
    CategoryValidator,
    Key,
    get_category_counts,
    get_subspaces,
    is_image,
    is_numeric,
    join_parts,
    split_parts,
)
from sb3_dueling.type_aliases import Array, Inputs, Observations

PAST_ACTIONS_KEY = "past_actions"
MAX_PIXEL_VALUE = 255


class InputEncoder:
    """
    The network is built on ``space``, which is always one that SB3 supports. The learners are thus independent of histories,
    and of categories that have several axes or do not start at 0.

    :param history_length: The number of observations in a window. The actions between them are inputs too.
    :param preserves_spatial_layout: Whether the extractor reads images and boards as planes, rather than flattening them
    :param channels_first: The extractor's argument of that name, if it was given one
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        history_length: int = 1,
        preserves_spatial_layout: bool = False,
        channels_first: bool | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.options: dict[str, Any] = dict(
            history_length=history_length, preserves_spatial_layout=preserves_spatial_layout, channels_first=channels_first
        )
        self.history = History(observation_space, action_space, history_length) if history_length > 1 else None
        self._is_dict = isinstance(observation_space, spaces.Dict)
        subspaces = get_subspaces(observation_space)
        action_sizes = ActionEncoding(action_space).part_sizes * (history_length - 1)
        self._parts: dict[Key, _Categories | _Vector | _Planes] = {}
        for key, space in subspaces.items():
            arguments = space, history_length, [] if self._is_dict else action_sizes
            if get_category_counts(space):
                if self.history or np.any(getattr(space, "start", 0)) or len(space.shape or ()) > 1:
                    self._parts[key] = _Categories(*arguments)
            elif self.history:
                has_planes = is_image(space) if self._is_dict else 2 <= len(space.shape or ()) <= 4
                self._parts[key] = (
                    _Planes(*arguments, channels_first) if preserves_spatial_layout and has_planes else _Vector(*arguments)
                )
        self.is_identity = not self._parts
        self._category_validator = CategoryValidator(observation_space)
        if self.history and self._is_dict:
            if PAST_ACTIONS_KEY in subspaces:
                raise ValueError(
                    f"`history_length={history_length}` adds the key {PAST_ACTIONS_KEY!r}: rename it in the env's space."
                )
            subspaces[PAST_ACTIONS_KEY] = spaces.MultiDiscrete(np.add(action_sizes, 1))
        subspaces |= {key: part.space for key, part in self._parts.items()}
        self.space = observation_space
        if self._parts:
            self.space = (
                spaces.Dict([(key, space) for key, space in subspaces.items() if key is not None])
                if self._is_dict
                else subspaces[None]
            )

    @overload
    def encode(self, observations: Observations, state: State | None = None) -> Observations: ...
    @overload
    def encode(self, observations: PyTorchObs, state: Sequence[Array] | None = None) -> PyTorchObs: ...
    @overload
    def encode(self, observations: Inputs, state: Sequence[Array] | None = None) -> Inputs: ...
    def encode(self, observations: Inputs, state: Sequence[Array] | None = None) -> Inputs:
        """Return the inputs for a batch of arrays or tensors, which ``state`` precedes if there is a history."""
        if self.is_identity:
            return observations
        parts: dict[Key, Array] = split_parts(observations)
        actions = None
        if self.history:
            assert state is not None
            for key, past in zip(self.history.subspaces, state, strict=False):
                latest = parts[key].reshape(-1, 1, *past.shape[2:])
                parts[key] = get_array_module(past).concatenate([past, latest], 1)
            actions = _flatten_rows(state[-1])
        if not self._is_dict:
            return self._parts[None].encode(parts[None], actions)
        parts |= {key: part.encode(parts[key], None) for key, part in self._parts.items()}
        if actions is not None:
            parts[PAST_ACTIONS_KEY] = actions
        return join_parts(parts)

    def encode_arguments(
        self, observations: Observations, n_rows: int, state: State | None, episode_start: ArrayLike | None
    ) -> tuple[Observations, State | None]:
        """Validate a call of ``predict``. Return the inputs, and the state that precedes ``observations``."""
        if self.is_identity:
            return observations, state
        self._category_validator.validate(observations)  # a later error would name the encoded value
        if self.history:
            state = self.history.resolve_state(state, episode_start, observations, n_rows)
        return self.encode(observations, state), state

    def advance_state[T: (np.ndarray, th.Tensor)](
        self, state: tuple[T, ...] | None, observations: T | Mapping[str, T], actions: T
    ) -> tuple[T, ...] | None:
        """Return the state that ``predict`` returns."""
        return self.history.advance(state, observations, actions) if self.history and state else state


# Each class below encodes one part of the observation. Its ``encode`` takes a window, (batch, length, *shape), and the
# actions as in a ``State``, (batch, len(action_sizes)). In a Dict the actions have their own key, and are None here.


class _Categories:
    """Zero-based categories along one axis. Each action is one more category."""

    def __init__(self, space: spaces.Space, length: int, action_sizes: list[int]) -> None:
        counts = get_category_counts(space) * length + [size + 1 for size in action_sizes]
        self._starts = np.tile(np.ravel(getattr(space, "start", 0)), length).astype(np.int64)
        self.space: spaces.Space = spaces.MultiDiscrete(counts)

    def encode(self, window: Array, actions: Array | None) -> Array:
        categories = _cast(_flatten_rows(window), np.int64) - convert_like(self._starts, window)
        return categories if actions is None else get_array_module(window).concatenate([categories, actions], 1)


class _Vector:
    """
    The flattened observations, then the one-hot actions. Numeric observations, except the latest, become
    differences to their successors, which is invertible: standardizing then gives a small velocity a position's scale.
    """

    def __init__(self, space: spaces.Space, length: int, action_sizes: list[int]) -> None:
        self._width = math.prod(space.shape or ())
        self._is_numeric = is_numeric(space)
        self._dtype = np.promote_types(np.dtype(space.dtype), np.float32)
        self._action_columns = np.repeat(np.arange(len(action_sizes)), action_sizes)
        self._one_based_actions = np.array([action for size in action_sizes for action in range(1, size + 1)], np.int64)
        size = length * self._width + sum(action_sizes)
        self.space: spaces.Space = spaces.MultiBinary(size)
        if self._is_numeric:
            self.space = spaces.Box(-np.inf, np.inf, (size,), self._dtype.type)

    def encode(self, window: Array, actions: Array | None) -> Array:
        values = _flatten_rows(window)
        columns = [values]
        if self._is_numeric:
            values = _cast(values, self._dtype)
            columns = [values[:, self._width :] - values[:, : -self._width], values[:, -self._width :]]
        if actions is not None:
            repeated_actions = _take_columns(actions, self._action_columns)
            is_taken: Array = repeated_actions == convert_like(self._one_based_actions, actions)  # type: ignore[assignment]
            columns.append(_cast(is_taken, values.dtype))
        return get_array_module(window).concatenate(columns, 1)


class _Planes:
    """One image, whose channels are a constant plane for each action and then the frames. A plane's value is the action."""

    def __init__(self, space: spaces.Space, length: int, action_sizes: list[int], channels_first: bool | None) -> None:
        self._frame_scaler = ImageScaler(space, None)
        frame_shape = space.shape or ()
        n_frame_channels, height, width = self._frame_scaler.shape
        self._is_channels_last = len(frame_shape) == 3 and self._frame_scaler.shape != frame_shape
        if len(frame_shape) == 3 and (channels_first is not None or is_board(space)):  # GridCNN's layout
            self._is_channels_last = not (has_channels_first(frame_shape) if channels_first is None else channels_first)
            n_frame_channels, height, width = np.roll(frame_shape, self._is_channels_last).tolist()
        self._frames_shape = (length * n_frame_channels, height, width)
        n_channels = length * n_frame_channels + len(action_sizes)
        sides = _select_sides(n_channels, height, width, self._is_channels_last) if channels_first is None else (height, width)
        self._padding = sides[0] - height, sides[1] - width
        shape = (*sides, n_channels) if self._is_channels_last else (n_channels, *sides)
        self._is_uint8 = is_image_space(space) and max(action_sizes, default=0) <= MAX_PIXEL_VALUE
        sizes = np.array(action_sizes, np.int64)
        if self._is_uint8:
            self.space: spaces.Space = spaces.Box(0, MAX_PIXEL_VALUE, shape, np.uint8)
            self._action_scales = MAX_PIXEL_VALUE // sizes
        else:  # a board must keep its bounds, by which it is recognized
            bounds = np.array([np.min(getattr(space, "low", 0)), np.max(getattr(space, "high", 1))], float)
            self.space = spaces.Box(min(bounds[0], 0), max(bounds[1], 1), shape, np.float32)
            self._action_scales = (1 / sizes).astype(np.float32)

    def encode(self, window: Array, actions: Array | None) -> Array:
        module = get_array_module(window)
        frames = window.reshape(-1, *self._frame_scaler.image_shape)
        if frames.ndim != 4:
            frames = self._frame_scaler.to_channels_first(frames)  # type: ignore[type-var]
        elif self._is_channels_last:
            frames = module.moveaxis(frames, -1, 1)
        planes = (frames if self._is_uint8 else _cast(frames, np.float32)).reshape(-1, *self._frames_shape)
        if actions is not None:
            actions = convert_like(actions, planes)  # replay keeps frames on a GPU, and actions on the host
            values = _cast(actions * convert_like(self._action_scales, planes), planes.dtype)
            action_planes = module.broadcast_to(values[:, :, None, None], (*values.shape, *self._frames_shape[1:]))
            planes = module.concatenate([action_planes, planes], 1)
        if any(self._padding):
            planes = _pad_planes(planes, *self._padding)
        return module.moveaxis(planes, 1, -1) if self._is_channels_last else planes


def _select_sides(n_channels: int, height: int, width: int, is_channels_last: bool) -> tuple[int, int]:
    """The extractors infer the channel axis from the shape. Return the smallest padded sides with which they find it."""

    def is_unambiguous(sides: tuple[int, int]) -> bool:
        if is_channels_last:
            return sides[1] != n_channels and not has_channels_first((*sides, n_channels))
        return has_channels_first((n_channels, *sides))

    lengths = sorted({length + extra for length in (height, width, n_channels) for extra in (0, 1)})
    candidates = [(rows, columns) for rows, columns in product(lengths, repeat=2) if rows >= height and columns >= width]
    return min(filter(is_unambiguous, candidates), key=math.prod)


def _pad_planes(planes: Array, n_rows: int, n_columns: int) -> Array:
    if isinstance(planes, np.ndarray):
        return np.pad(planes, [(0, 0), (0, 0), (0, n_rows), (0, n_columns)])
    return th.nn.functional.pad(planes, (0, n_columns, 0, n_rows))


def _flatten_rows(array: Array) -> Array:
    return array.reshape(-1, math.prod(array.shape[1:]))


def _take_columns(array: Array, columns: np.ndarray) -> Array:
    return array.take(columns, 1) if isinstance(array, np.ndarray) else array[:, convert_like(columns, array)]


def _cast(array: Array, dtype: type | np.dtype | th.dtype) -> Array:
    if isinstance(dtype, th.dtype):
        return th.as_tensor(array).to(dtype)
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(get_torch_dtype(np.dtype(dtype)))
