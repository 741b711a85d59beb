"""Validates recorded episodes against the env's spaces, and concatenates them into transitions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, overload

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.batch import map_arrays
from sb3_dueling.masks import (
    MASK_KEYS,
    concatenate_parts,
    find_mask_key,
    has_legal_action,
    select_latest_masks,
    to_boolean_masks,
)
from sb3_dueling.nesting import flatten_observation, match_flat_space
from sb3_dueling.replay.columns import TURN_PASSED
from sb3_dueling.spaces import Key, get_subspaces, join_parts
from sb3_dueling.type_aliases import Observations

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_STATE_FIELDS = ("observations", "infos")  # one more entry per episode, for its final state
_FLAG_SPACE = spaces.Discrete(2)
_REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float32)

# (field, key, entry index, flat index within the entry or None for all) -> the location to name in an error message
type Locator = Callable[[str, Key, int, int | None], str]


class Transitions(NamedTuple):
    """One entry per step. ``episode_ends`` marks the last step of each episode, terminated or not."""

    observations: Observations
    next_observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    episode_ends: np.ndarray
    masks: np.ndarray | None
    next_masks: np.ndarray | None
    turn_passed: np.ndarray | None


def _select_entries(values: Observations, entries: np.ndarray | slice) -> Observations:
    return map_arrays(itemgetter(entries), values)


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate ``range(start, start + length)`` over all pairs."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(Sequence):
    """
    A sequence of episodes that share flat arrays.

    :param fields: Minari's fields, concatenated over the episodes
    :param starts: Each episode's first entry in ``rewards``
    :param lengths: Each episode's number of steps
    :param indices: Each episode's index in ``fields``, which is the offset of its observations from its rewards
    :param locate: Formats the location of an entry of ``fields``
    """

    fields: dict[str, Observations]
    starts: np.ndarray
    lengths: np.ndarray
    indices: np.ndarray
    locate: Locator

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> "Episode": ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Episodes": ...

    def __getitem__(self, index: int | slice | np.ndarray) -> "Episode | Episodes":
        if isinstance(index, int | np.integer):
            return Episode(self, range(len(self))[index])
        return Episodes(self.fields, self.starts[index], self.lengths[index], self.indices[index], self.locate)

    def __add__(self, other: Iterable) -> list:
        return [*self, *other]

    def __radd__(self, other: Iterable) -> list:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes of {self.lengths.sum():,} steps in all>"

    def get_entries(self, field: str, selection: int | slice = slice(None)) -> np.ndarray | slice:
        """Return the entries of ``field`` that belong to ``selection``: a slice for one episode, otherwise indices."""
        n_extra = int(field in _STATE_FIELDS)
        starts = self.starts[selection] + n_extra * self.indices[selection]
        lengths = self.lengths[selection] + n_extra
        return slice(starts, starts + lengths) if isinstance(selection, int) else _concatenate_ranges(starts, lengths)


class Episode(Mapping):
    """A view of one of ``Episodes``, which keeps its rows and columns for error messages."""

    def __init__(self, source: Episodes, index: int) -> None:
        self.source = source
        self.index = index

    def __getitem__(self, field: str) -> Observations:
        return _select_entries(self.source.fields[field], self.source.get_entries(field, self.index))

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.fields)

    def __len__(self) -> int:
        return len(self.source.fields)

    def __repr__(self) -> str:
        return repr(dict(self))


class _Chunk(NamedTuple):
    """One episode, or all those of a table."""

    fields: Mapping[str, Any]
    lengths: np.ndarray | list[int]
    n_steps: int
    locate: Locator
    from_table: bool

    def count_entries(self, field: str) -> int:
        return self.n_steps + len(self.lengths) * (field in _STATE_FIELDS)


def _locate_in_episode(episode_index: int, field: str, key: Key, entry: int, cell: int | None) -> str:
    return f"Episode {episode_index}, step {entry}, field {field!r}" + ("" if key is None else f"[{key!r}]")


def _locate_in_table(table: Episodes, selection: slice, field: str, key: Key, entry: int, cell: int | None) -> str:
    return table.locate(field, key, np.r_[table.get_entries(field, selection)][entry], cell)


def _make_chunk(episode_index: int, episode: object) -> _Chunk:
    if isinstance(episode, Episodes):
        fields: dict[str, Any] = {
            field: _select_entries(episode.fields[field], episode.get_entries(field)) for field in episode.fields
        }
        return _Chunk(fields, episode.lengths, len(fields["rewards"]), partial(_locate_in_table, episode, slice(None)), True)
    get_field = episode.get if isinstance(episode, Mapping) else partial(getattr, episode)
    fields = {field: get_field(field, None) for field in (*FIELDS, "infos")}
    for field in FIELDS:
        if not isinstance(fields[field], Iterable) or not hasattr(fields[field], "__len__"):
            raise ValueError(
                f"Episode {episode_index} has no array in the field {field!r}. The required fields are {', '.join(FIELDS)}."
            )
    n_steps = len(fields["rewards"])
    if isinstance(episode, Episode):
        locate = partial(_locate_in_table, episode.source, slice(episode.index, episode.index + 1))
        return _Chunk(fields, [n_steps], n_steps, locate, True)
    return _Chunk(fields, [n_steps], n_steps, partial(_locate_in_episode, episode_index), False)


def _flatten_observations(chunk: _Chunk, space: spaces.Dict) -> _Chunk:
    """The observations are one structure of arrays, as in Minari, or a sequence with one structure for each step."""
    observations = match_flat_space(chunk.fields["observations"], space)
    if not isinstance(observations, Mapping):
        keys = list(space.spaces)
        observations = [flatten_observation(step, keys) if np.iterable(step) else step for step in observations]
    else:  # it may have further keys
        observations = flatten_observation(observations, list(space.spaces))
    return chunk._replace(fields={**chunk.fields, "observations": observations})


def _get_by_key(values: object, key: Key) -> Any:
    """Return the values under ``key`` in a dict of arrays or a list of dicts, or None."""
    if isinstance(values, Mapping):
        return values.get(key)
    if isinstance(values, list | tuple | np.ndarray) and any(isinstance(step, Mapping) and key in step for step in values):
        return [step.get(key) if isinstance(step, Mapping) else None for step in values]
    return None


def _read_array(chunk: _Chunk, field: str, key: Key, space: spaces.Space) -> np.ndarray:
    """Return a field of ``chunk`` as a numeric array of shape (entries, *space.shape)."""
    values = chunk.fields.get(field) if key is None else _get_by_key(chunk.fields.get(field), key)
    n_entries = chunk.count_entries(field)
    shape = space.shape or ()

    def make_error(entry: int, message: str) -> ValueError:
        return ValueError(f"{chunk.locate(field, key, entry, None)}: {message}.")

    if values is None:
        raise make_error(0, f"there is no {key!r} in the {field}" + ", as in other episodes" * (field == "infos"))
    if isinstance(values, Mapping) or not hasattr(values, "__len__"):
        raise make_error(0, f"found a {type(values).__name__}, but {space} needs an array")
    if len(values) != n_entries:
        raise make_error(
            min(len(values), n_entries), f"{len(values)} entries, but {chunk.n_steps} rewards require {n_entries}"
        )
    if field == "infos" and not isinstance(values, np.ndarray):
        values = [None if mask is None else concatenate_parts(mask) for mask in values]
    try:
        array = np.asarray(values)
    except ValueError:  # entries of unequal shapes
        array = np.array(None)
    channels_last_shape = (*shape[1:], shape[0]) if len(shape) == 3 and is_image_space(space) else None
    if array.dtype.kind not in "biuf":
        entries: list[np.ndarray] = []
        for entry, value in enumerate(values):
            try:
                entries.append(np.asarray(value, np.float64))
                is_valid = entries[-1].shape == entries[0].shape and entries[-1].size == np.prod(shape)
            except (TypeError, ValueError):
                is_valid = False
            if not is_valid:
                raise make_error(entry, f"found {value!r}, but the space needs numbers in the shape {shape}")
        array = np.stack(entries)
    if array.shape[1:] == shape:
        return array
    if array.shape[1:] == channels_last_shape:
        return np.moveaxis(array, -1, 1)
    # Table columns are reshaped to any space except an image, whose channel order would be ambiguous.
    if array[0].size == np.prod(shape) and (
        array[0].size == 1 or (chunk.from_table and array.ndim == 2 and not channels_last_shape)
    ):
        return array.reshape(-1, *shape)
    hint = ". Pass them as the model receives them, after any frame stacking" * (field == "observations")
    raise make_error(0, f"the shape is {array.shape[1:]}, but must be {shape}{hint}")


def _is_out_of_bounds(values: np.ndarray, space: spaces.Space) -> np.ndarray:
    """``space`` has an integer dtype."""
    if isinstance(space, spaces.Box):
        return (values < space.low) | (values > space.high)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (values < space.start) | (values > space.start + sizes - 1)
    return (values < 0) | (values > 1)


def _reject_values(
    chunks: list[_Chunk], field: str, key: Key, values: np.ndarray, is_invalid: np.ndarray, message: str
) -> None:
    """Raise a ``ValueError`` for the first value that ``is_invalid`` marks, if any."""
    if not is_invalid.any():
        return
    flat_index = int(is_invalid.argmax())
    entry, cell = divmod(flat_index, is_invalid[0].size)
    for chunk in chunks:
        if entry < (n_entries := chunk.count_entries(field)):
            raise ValueError(f"{chunk.locate(field, key, entry, cell)}: {values.flat[flat_index]} {message}.")
        entry -= n_entries


def _read_field(chunks: list[_Chunk], field: str, space: spaces.Space, key: Key = None) -> np.ndarray:
    """Concatenate and validate a field of all chunks, in the shape and dtype of ``space``."""
    arrays = [_read_array(chunk, field, key, space) for chunk in chunks]
    values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    reject_values = partial(_reject_values, chunks, field, key, values)
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f":
        narrowest_dtype = min(dtype, np.dtype(np.float32))  # networks take float32, regardless of the space
        with np.errstate(over="ignore"):
            reject_values(
                ~np.isfinite(values.astype(narrowest_dtype, copy=False)), f"is not a finite number in {narrowest_dtype}"
            )
    else:
        if values.dtype.kind == "f":
            reject_values(~np.isfinite(values) | (values != np.floor(values)), "is not an integer")
        message = f"is outside the space {space}" if field in ("observations", "actions") else "is not a flag: 0 or 1"
        reject_values(_is_out_of_bounds(values, space), message)
    return values.astype(dtype, copy=False)


def _has_info(chunks: list[_Chunk], key: str) -> bool:
    return any(_get_by_key(chunk.fields.get("infos"), key) is not None for chunk in chunks)


def read_steps(
    episodes: object, observation_space: spaces.Space, action_space: spaces.Space, use_masking: bool = True
) -> Transitions:
    """
    Validate ``episodes`` and concatenate their steps. The result shares no memory with ``episodes``.

    As in training, an episode whose last mask allows no action counts as terminated, and that mask as all True.

    :param episodes: A Minari dataset, an iterable of mappings or objects with Minari's fields, one of these alone,
        or what ``episodes_from_table`` returns
    :param observation_space: The model's observation space. Byte images may also be channels-last.
    :param action_space: The env's action space: ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``
    :param use_masking: Whether to read masks, from the observations or else from the infos
    :return: The transitions
    """
    if hasattr(episodes, "columns"):
        raise ValueError("`episodes` is a DataFrame: convert it with sb3_dueling.data.episodes_from_table(frame, ...).")
    if isinstance(episodes, Mapping | Episodes) or hasattr(episodes, "rewards"):
        episodes = [episodes]
    if isinstance(episodes, str) or not isinstance(episodes, Iterable):
        raise ValueError(f"`episodes` must be a Minari dataset or an iterable of episodes, not a {type(episodes).__name__}.")
    chunks = [_make_chunk(index, episode) for index, episode in enumerate(episodes)]
    chunks = [chunk for chunk in chunks if chunk.n_steps or len(chunk.fields["actions"])]
    if not chunks:
        raise ValueError("`episodes` contains no steps.")
    if isinstance(observation_space, spaces.Dict):
        chunks = [_flatten_observations(chunk, observation_space) for chunk in chunks]

    subspaces = get_subspaces(observation_space)
    observations = join_parts({key: _read_field(chunks, "observations", space, key) for key, space in subspaces.items()})
    actions = _read_field(chunks, "actions", action_space).astype(np.int64)
    rewards = _read_field(chunks, "rewards", _REWARD_SPACE).copy()
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    episode_ends = np.zeros(len(rewards), bool)
    episode_ends[np.cumsum(lengths) - 1] = True
    flags = {field: _read_field(chunks, field, _FLAG_SPACE).astype(bool) for field in ("terminations", "truncations")}
    for field, flag in flags.items():
        _reject_values(
            chunks, field, None, flag, flag & ~episode_ends, "ends the episode, but more steps follow. Split the episode there"
        )
    terminations = flags["terminations"]
    observation_indices = np.arange(len(rewards)) + np.repeat(np.arange(len(lengths)), lengths)

    masks = None
    next_masks = None
    encoding = ActionEncoding(action_space)
    all_masks = None
    info_keys = [key for key in MASK_KEYS if _has_info(chunks, key)]
    mask_key = find_mask_key(observations)
    if use_masking and mask_key:
        latest_masks = select_latest_masks(observations, encoding)
        all_masks = to_boolean_masks(latest_masks, len(latest_masks), encoding)
    elif use_masking and info_keys:
        mask_key = info_keys[0]
        all_masks = _read_field(chunks, "infos", spaces.MultiBinary(encoding.n_choices), mask_key).astype(bool)
    if all_masks is not None:
        masks = all_masks[observation_indices]
        next_masks = all_masks[observation_indices + 1]
        is_legal = np.take_along_axis(
            masks, actions.reshape(len(actions), -1) - encoding.part_starts + encoding.part_offsets, axis=1
        )
        message = f"is forbidden by that step's {mask_key!r} (see `use_masking`)"
        _reject_values(chunks, "actions", None, actions, ~is_legal, message)
        has_no_action = ~has_legal_action(next_masks, encoding).all(axis=1)
        terminations[has_no_action] = True
        next_masks[has_no_action] = True
    turn_passed = None
    if _has_info(chunks, TURN_PASSED):
        turn_passed = _read_field(chunks, "infos", _FLAG_SPACE, TURN_PASSED).astype(bool)[observation_indices + 1]
    return Transitions(
        _select_entries(observations, observation_indices),
        _select_entries(observations, observation_indices + 1),
        actions,
        rewards,
        terminations,
        episode_ends,
        masks,
        next_masks,
        turn_passed,
    )
