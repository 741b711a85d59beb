"""Converts a table with one row per step to episodes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sb3_dueling.masks import MASK_KEY
from sb3_dueling.offline import segmentation
from sb3_dueling.offline.episodes import Episodes
from sb3_dueling.offline.table import Column, Table, format_location, normalize_name
from sb3_dueling.spaces import Key, join_parts

__all__ = ["episodes_from_table"]

type Columns = str | Sequence[str]
type ColumnsByKey = dict[Key, list[Column]]


def episodes_from_table(
    frame: pd.DataFrame,
    observations: Columns | Mapping[str, Columns] | None = None,
    actions: Columns | None = None,
    reward: str | None = None,
    *,
    episode: Columns | bool | None = None,
    step: str | bool | None = None,
    time: str | bool | None = None,
    terminated: str | bool | None = None,
    truncated: str | bool | None = None,
    next_observations: Columns | Mapping[str, Columns] | bool | None = None,
    action_masks: Columns | bool | None = None,
) -> Episodes:
    """
    Convert a table with one row per step to episodes. A row holds an observation, the action taken and its reward.

    An argument left at None selects a column with a default name, such as its own. False means that there is none.
    Only columns passed as ``episode``, ``step`` or ``time`` reorder rows. An ambiguous table raises a ``ValueError``.

    :param frame: The table. Named levels of its index count as columns.
    :param observations: The columns of an observation, or a dict of them for a ``Dict`` space
    :param actions: The column or columns of an action
    :param reward: The column of rewards
    :param episode: The column or columns of an episode's id. Without one, the table is split at its end flags.
    :param step: The column to sort each episode by: a counter or evenly spaced times, with no gaps
    :param time: A column of times or numbers to sort by instead, which may have gaps
    :param terminated: The column that marks a step after which no reward can follow, or True if every episode
        that is not truncated terminates
    :param truncated: The column that marks a step at which an episode was truncated, as by a time limit
    :param next_observations: The columns of the observation after the step, in the layout of ``observations``.
        Without them, the last row of an episode that did not terminate gives only the final observation.
    :param action_masks: The column or columns that flag the legal actions of each row
    :return: A sequence of read-only mappings with Minari's fields, sorted by id if ``episode`` is passed
    """
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"`frame` must be a pandas DataFrame, not a {type(frame).__name__}.")
    if len(frame) == 0:
        raise ValueError("`frame` contains no steps.")
    table = Table(frame)
    observation_columns = _select_columns_by_key(table, "observations", observations)
    action_columns = table.select_columns("actions", actions, required=True)
    reward_columns = table.select_columns("reward", reward, required=True)
    mask_columns = table.select_columns("action_masks", action_masks)
    id_columns = table.select_columns("episode", episode)
    order_parameter = "time" if step is None or step is False else "step"
    order_name = time if order_parameter == "time" else step
    order_column = None if order_name is None else table.select_column(order_parameter, order_name)
    next_columns = _select_next_columns(table, next_observations, observation_columns)

    rows, is_last = segmentation.sort_rows(table, id_columns, episode is not None, order_parameter, order_column)
    is_observation_only = table.find_empty_rows(action_columns + reward_columns)[rows]
    is_episode_end, is_terminated = segmentation.find_ends(
        table, rows, is_last, is_observation_only, id_columns, terminated, truncated
    )

    continues_episode = ~is_episode_end[:-1]
    if order_column is not None:
        segmentation.check_increasing(table, rows, continues_episode, order_parameter, order_column)
    if next_columns:  # they verify each transition, so no other check is needed
        for key, columns in observation_columns.items():
            for column, next_column in zip(columns, next_columns[key], strict=True):
                segmentation.check_next_observations(table, rows, continues_episode, column, next_column)
    else:
        if order_column is None:
            segmentation.check_unsorted_rows(table, rows, continues_episode, step, time)
        if episode is None and not id_columns:
            segmentation.check_no_unused_ids(table, rows, continues_episode)

    # An episode's last row is a step only if its outcome is known.
    is_step = ~is_episode_end
    is_step[is_episode_end] = ~is_observation_only[is_episode_end] & (is_terminated | bool(next_columns))
    if not is_step.any():
        raise ValueError("`frame` contains no steps: each episode is one row with no outcome. Pass `next_observations=`.")
    is_dropped = is_episode_end & np.append(True, is_episode_end[:-1]) & ~is_step & ~is_observation_only
    if id_columns and is_dropped.any():
        warnings.warn(
            f"{format_location(table.index, rows[is_dropped][0], id_columns)}: this id has one row and no outcome, so it is "
            f"skipped ({is_dropped.sum()} in all). Check its spelling, or pass `next_observations=`.",
            stacklevel=2,
        )
    columns_by_field: dict[str, ColumnsByKey] = {
        "observations": observation_columns,
        "next_observations": next_columns,
        "actions": {None: action_columns},
        "rewards": {None: reward_columns},
        "infos": {MASK_KEY: mask_columns} if mask_columns else {},
    }
    return _build_episodes(table, columns_by_field, rows, is_episode_end, is_step, is_terminated)


def _select_columns_by_key(table: Table, parameter: str, value: object) -> ColumnsByKey:
    names = value if isinstance(value, Mapping) else {None: value}
    return {key: table.select_columns(parameter, columns, required=True) for key, columns in names.items()}


def _select_next_columns(table: Table, value: object, observation_columns: ColumnsByKey) -> ColumnsByKey:
    """Return the columns of the next observation, or an empty dict if there are none."""
    if value is False:
        return {}
    if value is None:
        candidates = [column for column in table.unused_columns if "next" in normalize_name(column)]
        if not candidates:
            return {}
        columns_by_name = {normalize_name(column).replace("next", "", 1): column for column in candidates}
        try:
            value = {
                key: [columns_by_name[normalize_name(name)] for name in names] for key, names in observation_columns.items()
            }
        except KeyError:
            raise ValueError(
                f"The columns {candidates} may hold next observations, but do not match the observations' names. "
                "Pass them as `next_observations=`, or pass `next_observations=False`."
            ) from None
    next_columns = _select_columns_by_key(table, "next_observations", value)

    def get_shapes(columns_by_key: ColumnsByKey) -> dict[Key, list[tuple[int, ...]]]:
        return {key: [table.get_numbers(column).shape for column in columns] for key, columns in columns_by_key.items()}

    if get_shapes(next_columns) != get_shapes(observation_columns):
        expected = join_parts(observation_columns)
        raise ValueError(f"`next_observations={value}` must have the layout of the observations, {expected}.")
    return next_columns


def _build_episodes(
    table: Table,
    columns_by_field: dict[str, ColumnsByKey],
    rows: np.ndarray,
    is_episode_end: np.ndarray,
    is_step: np.ndarray,
    is_terminated: np.ndarray,
) -> Episodes:
    """Read each field from its columns. ``is_terminated`` has one entry per episode, and the other arrays one per row."""
    lengths = np.diff(np.cumsum(is_step)[is_episode_end], prepend=0)
    has_steps = lengths > 0
    # A last row that is a step appears twice, since it also provides the final observation.
    repeats = np.ones(len(rows), np.int64)
    repeats[is_episode_end] = is_step[is_episode_end].astype(np.int64) + has_steps
    observation_rows = np.repeat(rows, repeats)
    step_rows = rows[is_step]
    lengths = lengths[has_steps]
    is_terminated = is_terminated[has_steps]
    ends_with_step = is_step[is_episode_end][has_steps]
    stops = np.cumsum(lengths)
    episode_indices = np.arange(len(lengths))
    final_entries = stops + episode_indices

    observations = {
        key: table.read_values(columns, observation_rows) for key, columns in columns_by_field["observations"].items()
    }
    is_from_next_column = np.zeros(len(observation_rows), bool)
    if next_columns := columns_by_field["next_observations"]:
        is_empty = table.find_empty_rows([column for columns in next_columns.values() for column in columns])
        is_from_next_column[final_entries] = ends_with_step & ~(is_terminated & is_empty[step_rows[stops - 1]])
    for key, columns in next_columns.items():
        final_observations = table.read_values(columns, observation_rows[is_from_next_column])
        observations[key] = observations[key].astype(np.result_type(observations[key], final_observations), copy=False)
        observations[key][is_from_next_column] = final_observations

    fields: dict[str, Any] = {
        "observations": join_parts(observations),
        "actions": table.read_values(columns_by_field["actions"][None], step_rows),
        "rewards": table.read_values(columns_by_field["rewards"][None], step_rows),
        "terminations": np.zeros(len(step_rows), bool),
        "truncations": np.zeros(len(step_rows), bool),
    }
    fields["terminations"][stops - 1] = is_terminated
    fields["truncations"][stops - 1] = ~is_terminated
    if columns_by_field["infos"]:
        masks = table.read_values(columns_by_field["infos"][MASK_KEY], observation_rows)
        masks[final_entries[ends_with_step]] = 1  # no row has the masks of these final observations
        fields["infos"] = {MASK_KEY: masks}
    cell_columns = {
        field: {key: table.get_cell_columns(columns) for key, columns in columns_by_key.items()}
        for field, columns_by_key in columns_by_field.items()
    }
    locator = _TableLocator(table.index, step_rows, observation_rows, is_from_next_column, cell_columns)
    return Episodes(fields, stops - lengths, lengths, episode_indices, locator)


@dataclass(frozen=True, eq=False)
class _TableLocator:
    """Names the row and column that an entry came from, without a reference to the table's data."""

    index: pd.Index
    step_rows: np.ndarray
    observation_rows: np.ndarray
    is_from_next_column: np.ndarray
    cell_columns: dict[str, ColumnsByKey]

    def __call__(self, field: str, key: Key, entry: int, cell: int | None) -> str:
        row = (self.observation_rows if field in ("observations", "infos") else self.step_rows)[entry]
        if field == "observations" and self.is_from_next_column[entry]:
            field = "next_observations"
        columns_by_key = self.cell_columns.get(field, {})
        if key in columns_by_key:
            columns = columns_by_key[key] if cell is None else [columns_by_key[key][cell]]
        else:
            columns = [column for columns in columns_by_key.values() for column in columns]
        return format_location(self.index, row, columns) if columns else "The table"
