"""
Splits a table's rows into episodes.

Only columns that the caller names reorder rows. Any other column can only confirm the order, or raise an error.
``continues_episode[i]`` is whether ``rows[i + 1]`` follows ``rows[i]`` in one episode.
"""

import numpy as np
import pandas as pd

from sb3_dueling.offline.table import DEFAULT_NAMES, Column, Table, parse_times

# A month or a day with a clock change is less than this many times the shortest one. A missing step is more.
MAX_INTERVAL_RATIO = 1.5
_SAVED_INDEX_NAMES = "unnamed0|index"  # as to_csv with read_csv, and reset_index, name it


def sort_rows(
    table: Table, id_columns: list[Column], sorts_ids: bool, parameter: str, order_column: Column | None
) -> tuple[np.ndarray, np.ndarray]:
    """
    Return the rows in order, and whether each is the last of its id.

    :param sorts_ids: Whether to sort by id. Otherwise the rows of each id must be adjacent.
    :param parameter: The parameter that named ``order_column``
    :param order_column: The column to sort by within each id, if any
    """
    ids = np.zeros(len(table.index), np.int64)
    for column in id_columns:
        ids = pd.factorize(ids * len(ids) + table.read_ids(column), sort=sorts_ids)[0]
    if id_columns and not sorts_ids:
        hint = f"Pass `episode={id_columns[0]!r}` to group the rows by it, and `step=` or `time=` to sort them"
        table.reject_rows(np.diff(ids, prepend=0) < 0, None, id_columns[0], f"this id also has earlier rows. {hint}")
    times = np.arange(len(ids)) if order_column is None else table.read_times(order_column, parameter)[0]
    rows = np.lexsort((times, ids))
    continues_episode = np.diff(ids[rows]) == 0
    hint = f"Pass the columns that identify an episode as `episode=`, or `{parameter}=False` if the rows are in order"
    is_repeated = continues_episode & (np.diff(times[rows]) == 0)
    table.reject_rows(is_repeated, rows[1:], order_column, f"its episode has this value twice. {hint}")
    return rows, np.append(~continues_episode, True)


def find_ends(
    table: Table,
    rows: np.ndarray,
    is_last: np.ndarray,
    is_observation_only: np.ndarray,
    id_columns: list[Column],
    terminated: str | bool | None,
    truncated: str | bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each of ``rows`` ends an episode, and whether each episode terminated."""
    precedes_final_row = np.append(is_observation_only[1:] & ~is_last[:-1], False)

    def read_end_flags(column: Column | None) -> np.ndarray:
        """A row with only an observation inherits the flag of the previous row, and ends that row's episode."""
        flags = table.read_flags(column, rows, is_observation_only)
        flags = (flags & ~precedes_final_row) | np.roll(flags & precedes_final_row, 1)
        if id_columns:
            message = (
                "the episode ends here, but its id continues. Pass `step=` or `time=` to sort the rows, the columns that "
                "identify an episode as `episode=`, or `episode=False` to split at the flags"
            )
            table.reject_rows(flags & ~is_last, rows, column, message)
        return flags

    terminated_column = table.select_column("terminated", terminated)
    truncated_column = table.select_column("truncated", truncated)
    done_column = table.select_column("done", table.match_columns(DEFAULT_NAMES["done"])[:1])
    terminations = read_end_flags(terminated_column)
    truncations = read_end_flags(truncated_column)
    has_terminated = terminated is not None or terminated_column is not None
    has_truncated = truncated is not None or truncated_column is not None
    message = "the episode may have terminated or been truncated. Pass"
    if done_column is None:
        if id_columns and not has_terminated and truncated is not True:
            hint = "a column of flags as `terminated=`, `terminated=True` if all terminate, or `terminated=False` if none do"
            table.reject_rows(is_last & ~truncations, rows, id_columns[0], f"{message} {hint}")
    elif not has_terminated and not has_truncated:
        hint = (
            f"`terminated={done_column!r}` if there is no time limit, `truncated={done_column!r}` if nothing else ends "
            "an episode, or a column for each"
        )
        table.reject_rows(table.read_flags(done_column, rows, is_observation_only), rows, done_column, f"{message} {hint}")
    elif truncated is not True and (not has_terminated or terminated_column == done_column):
        terminations = read_end_flags(done_column) & ~truncations  # "done" is also set on truncation
    elif not has_truncated and terminated is not True:
        truncations = read_end_flags(done_column) & ~terminations
    is_episode_end = is_last | terminations | truncations
    if terminated is True:
        terminations = is_episode_end & ~truncations
    return is_episode_end, terminations[is_episode_end]


def check_increasing(table: Table, rows: np.ndarray, continues_episode: np.ndarray, parameter: str, column: Column) -> None:
    """Check that ``column`` increases within each episode, and skips no value if ``parameter`` is ``"step"``."""
    times, is_temporal = table.read_times(column, parameter)
    intervals = np.diff(times[rows])
    message = (
        f"the value does not increase here. Pass `{parameter}={column!r}` to sort by it, `{parameter}=False` if the rows "
        "are in order, or `episode=` if another episode starts"
    )
    table.reject_rows(continues_episode & (intervals <= 0), rows[1:], column, message)
    if parameter == "step" and continues_episode.any():
        is_gap = intervals > MAX_INTERVAL_RATIO * intervals[continues_episode].min() if is_temporal else intervals != 1
        message = (
            "the previous step is missing. Give each contiguous run its own id in `episode=`, "
            f"or pass `time={column!r}` if the column only orders the rows"
        )
        table.reject_rows(continues_episode & is_gap, rows[1:], column, message)


def check_unsorted_rows(
    table: Table, rows: np.ndarray, continues_episode: np.ndarray, step: str | bool | None, time: str | bool | None
) -> None:
    """Check the table's own order against its step counter, else its time columns, else its row labels."""
    if (column := table.select_column("step", step)) is not None:
        check_increasing(table, rows, continues_episode, "step", column)
        return
    if step is False or time is False:
        return
    # A used column, such as an observed day of the week, need not increase.
    time_columns = [column for column in table.match_columns(DEFAULT_NAMES["time"]) if column in table.unused_columns]
    for column in time_columns:
        check_increasing(table, rows, continues_episode, "time", table.select_column("time", [column]))
    if time_columns:
        return
    labels = {column: table.get_series(column) for column in table.match_columns(_SAVED_INDEX_NAMES)}
    if table.index.nlevels == 1:
        labels[table.index.name or "index"] = pd.Series(table.index.to_numpy())
    for column, series in labels.items():
        values = parse_times(series).array[rows]
        message = "the row label decreases, as in a shuffled table. Pass `step=` or `time=`, or `step=False` if it is in order"
        table.reject_rows(continues_episode & np.asarray(values[1:] < values[:-1]), rows[1:], column, message)


def check_no_unused_ids(table: Table, rows: np.ndarray, continues_episode: np.ndarray) -> None:
    """Reject an unused column that could split an episode: it repeats values, and changes within the episode."""
    for column in table.unused_columns:
        codes, values = table.get_series(column).astype(str).factorize()
        if len(values) < len(codes):
            message = (
                f"this column may mark another episode. Pass `episode={column!r}` if it is an id, "
                "`terminated=` or `truncated=` if it is an end flag, or `episode=False` if it is neither"
            )
            table.reject_rows(continues_episode & (np.diff(codes[rows]) != 0), rows[1:], column, message)


def check_next_observations(
    table: Table, rows: np.ndarray, continues_episode: np.ndarray, column: Column, next_column: Column
) -> None:
    previous_rows = rows[:-1][continues_episode]
    expected = table.read_values([column], rows[1:][continues_episode])
    is_different = ~np.isclose(table.get_numbers(next_column)[previous_rows], expected, rtol=1e-6, atol=0)
    message = (
        f"it differs from {column!r} in the next row of its episode. Pass `episode=` with an id for each contiguous run, "
        "`step=` to sort the rows, or `next_observations=False`"
    )
    table.reject_rows(is_different, previous_rows, next_column, message)
