"""Looks up a DataFrame's columns, converts their cells to arrays, and names their locations in errors."""

import ast
import re
import unicodedata
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

# Patterns over normalized names. Each key but "done" is a parameter of episodes_from_table.
DEFAULT_NAMES = {
    "observations": "obs|observations?|state",
    "actions": "actions?",
    "reward": "rewards?",
    "episode": "episodes?|episodeid|episodeindex",
    "step": "steps?|stepid|stepindex|timestep|t",
    "time": "time|timestamp|date|datetime|day|week|period",
    "action_masks": "actionmasks?",
    "terminated": "terminated|terminations?|terminals?|isterminal",
    "truncated": "truncated|truncations?|timeouts?|timelimittruncated",
    "done": "dones?",
}
_VECTOR_PARAMETERS = ("observations", "next_observations", "actions", "action_masks")
_WORD_VALUES = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "": np.nan}

type Column = Hashable


def normalize_name(column: Column) -> str:
    """Keep only the lowercase letters and digits, so that ``Episode ID`` equals ``episode_id``."""
    return re.sub(r"[\W_]", "", str(column)).casefold()


def format_location(index: pd.Index, row: int, columns: list[Column]) -> str:
    columns = list(dict.fromkeys(columns))
    label = f"Row {index[row : row + 1].tolist()[0]!r}" + ("" if index.is_unique else f" (at position {row})")
    return f"{label}, column {columns[0]!r}" if len(columns) == 1 else f"{label}, columns {columns}"


def parse_times(series: pd.Series) -> pd.Series:
    """Convert text to numbers, or else to datetimes. A cell that is not ISO 8601 becomes NaT."""
    if series.dtype.kind in "biufmM":
        return series
    try:
        return pd.to_numeric(series)
    except (TypeError, ValueError):
        return pd.to_datetime(series, format="ISO8601", utc=True, errors="coerce")


def _parse_cell(cell: Any) -> np.ndarray | float:
    if isinstance(cell, str):
        text = cell.strip()
        if not re.match(r"\[|\(.*,", text):
            return float(_WORD_VALUES.get(text.lower(), text))
        # to_csv writes str(cell), where NumPy separates values with spaces and wraps the scalars of a list in their type.
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
        cell = ast.literal_eval(re.sub(r"(?<=[\w.\]])\s+(?=[-\w\[])", ",", text))
    if not isinstance(cell, list | tuple | np.ndarray):
        return float(cell)
    array = np.asarray(cell)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"dtype={array.dtype} is not numeric.")
    return array


class Table:
    """A DataFrame whose named index levels count as columns. A row is a position in code, and a label in messages."""

    def __init__(self, frame: pd.DataFrame) -> None:
        if frame.columns.has_duplicates:
            raise ValueError(f"`frame` has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
        self.index = frame.index
        levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name is not None}
        self._columns = levels | dict(frame.items())
        self._numbers: dict[Column, np.ndarray] = {}
        self.unused_columns = list(self._columns)

    def reject_rows(self, is_invalid: np.ndarray, rows: np.ndarray | None, column: Column, message: str) -> None:
        """Raise a ``ValueError`` for the first of ``rows`` (None for all) that ``is_invalid`` marks, if any."""
        if is_invalid.any():
            index = int(is_invalid.argmax()) // is_invalid[0].size
            raise ValueError(f"{format_location(self.index, index if rows is None else rows[index], [column])}: {message}.")

    def match_columns(self, pattern: str) -> list[Column]:
        return [column for column in self._columns if re.fullmatch(pattern, normalize_name(column))]

    def select_columns(self, parameter: str, value: Any, required: bool = False) -> list[Column]:
        """Return the columns that ``value`` names, or for None those with a default name, and mark them as used."""
        if value is None:
            columns = self._find_default_columns(parameter)
        elif isinstance(value, bool):
            columns = []
        else:
            columns = [
                self._resolve_name(parameter, name) for name in (value if pd.api.types.is_list_like(value) else [value])
            ]
        if required and not columns:
            raise ValueError(f"Pass `{parameter}=`, out of the columns {list(self._columns)}.")
        if len(columns) > 1 and parameter not in (*_VECTOR_PARAMETERS, "episode"):
            raise ValueError(f"`{parameter}=` takes one column, not {columns}.")
        self.unused_columns = [column for column in self.unused_columns if column not in columns]
        return columns

    def select_column(self, parameter: str, value: object) -> Column | None:
        return next(iter(self.select_columns(parameter, value)), None)

    def _find_default_columns(self, parameter: str) -> list[Column]:
        suffix = r"\d*" if parameter in _VECTOR_PARAMETERS else ""
        columns = self.match_columns(f"(?:{DEFAULT_NAMES[parameter]}){suffix}")
        if len(columns) <= 1:
            return columns
        names = [normalize_name(column) for column in columns]
        stem = names[0].rstrip("0123456789")
        suffixes = [name.removeprefix(stem) for name in names]
        if len(set(names)) < len(names) or not all(map(str.isdigit, suffixes)):
            raise ValueError(f"The columns {columns} are ambiguous. Pass `{parameter}=`.")
        return [columns[index] for index in np.argsort([int(suffix) for suffix in suffixes])]

    def _resolve_name(self, parameter: str, name: Column) -> Column:
        if name in self._columns:
            return name
        matches = [column for column in self._columns if str(column).strip() == name]
        if len(matches) != 1:
            raise ValueError(f"`{parameter}=` names the column {name!r}, but `frame` has only {list(self._columns)}.")
        return matches[0]

    def get_series(self, column: Column) -> pd.Series:
        """Return ``column`` with the dtype that pandas infers, be it categorical, nullable or backed by pyarrow."""
        return pd.Series(self._columns[column].to_numpy())

    def get_numbers(self, column: Column) -> np.ndarray:
        """Return ``column`` with NaN for missing values. Array cells add their axes."""
        if column not in self._numbers:
            series = self.get_series(column)
            self._numbers[column] = series.to_numpy() if series.dtype.kind in "biuf" else self._parse_cells(series, column)
        return self._numbers[column]

    def _parse_cells(self, series: pd.Series, column: Column) -> np.ndarray:
        try:
            codes, cells = series.factorize()  # so that each distinct cell is parsed once
        except TypeError:  # lists and arrays are unhashable
            is_present = series.notna().to_numpy()
            codes = np.where(is_present, np.cumsum(is_present) - 1, -1)
            cells = series[is_present]
        values = []
        for code, cell in enumerate(cells):
            try:
                values.append(_parse_cell(cell))
                is_valid = np.shape(values[-1]) == np.shape(values[0])
            except (TypeError, ValueError, SyntaxError):
                is_valid = False
            if not is_valid:
                self.reject_rows(codes == code, None, column, f"{cell!r} is not a number, or an array of the column's shape")
        if (codes < 0).any():  # the code -1 selects this last entry
            values.append(np.full(np.shape(values[0]) if values else (), np.nan))
        return np.array(values)[codes]

    def find_empty_rows(self, columns: list[Column]) -> np.ndarray:
        """Return whether each row has no value in any of ``columns``."""
        is_missing = [np.isnan(self.get_numbers(column)).reshape(len(self.index), -1).all(axis=1) for column in columns]
        return np.logical_and.reduce(is_missing)

    def read_values(self, columns: list[Column], rows: np.ndarray) -> np.ndarray:
        """Return finite values. Those of several columns are flattened and concatenated."""
        arrays = [self.get_numbers(column)[rows] for column in columns]
        for column, array in zip(columns, arrays, strict=True):
            self.reject_rows(~np.isfinite(array), rows, column, "the value is missing, NaN or infinite")
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate([array.reshape(len(rows), np.prod(array.shape[1:], dtype=int)) for array in arrays], axis=1)

    def get_cell_columns(self, columns: list[Column]) -> list[Column]:
        """Return the source column of each value in a row of ``read_values``."""
        return [column for column in columns for _ in range(self.get_numbers(column)[0].size)]

    def read_flags(self, column: Column | None, rows: np.ndarray, may_be_empty: np.ndarray) -> np.ndarray:
        if column is None:
            return np.zeros(len(rows), bool)
        values = self.get_numbers(column)[rows]
        is_valid = np.isin(values, (0, 1)) | (np.isnan(values) & may_be_empty) if values.ndim == 1 else np.zeros(1, bool)
        self.reject_rows(~is_valid, rows, column, "a flag must be 0 or 1, true or false, or yes or no")
        return values == 1

    def read_ids(self, column: Column) -> np.ndarray:
        """Return the rank of each row's id."""
        codes, ids = self.get_series(column).factorize(sort=True)
        self.reject_rows(codes < 0, None, column, "the episode's id is missing")
        spellings: dict[str, object] = {}
        for code, value in enumerate(ids):
            first_value = spellings.setdefault(unicodedata.normalize("NFKC", str(value)).strip().rstrip(".").casefold(), value)
            if first_value is not value:
                hint = "Correct the spelling, or pass a column of distinct numbers as `episode=`"
                self.reject_rows(
                    codes == code, None, column, f"the ids {value!r} and {first_value!r} may be one episode. {hint}"
                )
        return codes

    def read_times(self, column: Column, parameter: str) -> tuple[np.ndarray, bool]:
        """Return ``column`` as sortable numbers, and whether they are datetimes or timedeltas."""
        series = parse_times(self.get_series(column))
        hint = f"Convert the column with pd.to_datetime, or pass `{parameter}=False` if the rows are in order"
        self.reject_rows(series.isna().to_numpy(), None, column, f"missing, or not a number or an ISO 8601 time. {hint}")
        return series.astype(np.float64 if series.dtype.kind == "f" else np.int64).to_numpy(), series.dtype.kind in "mM"
