"""The fields of a transition other than its observations."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sb3_dueling.actions import ActionEncoding

TURN_PASSED = "turn_passed"  # the name of a column, and its key in a step's info


class Column(NamedTuple):
    dtype: type
    value_axis: str | None = None  # "part" or "choice", if it has a value for each part or choice of an action
    default: bool | None = None  # makes the column optional: it is allocated at its first write, and filled with this


COLUMNS = dict(
    actions=Column(np.int64, value_axis="part"),
    rewards=Column(np.float32),
    dones=Column(np.float32),
    timeouts=Column(np.float32),
    discontinuities=Column(np.bool_),  # the next row does not continue this one
    masks=Column(np.bool_, value_axis="choice", default=True),  # the legal actions
    next_masks=Column(np.bool_, value_axis="choice", default=True),  # the legal actions of the next observation
    off_policy=Column(np.bool_, default=False),  # when the step was last trained on, its action was not the greedy one
    skipped=Column(np.bool_, default=False),  # an autoreset step, which is excluded from sampling
    turn_passed=Column(np.bool_, default=False),  # in a zero-sum game, the opponent takes the next action
)
REQUIRED_COLUMNS = tuple(name for name, column in COLUMNS.items() if column.default is None)
BASIC_COLUMNS = ("actions", "rewards", "dones", "timeouts", "discontinuities", "off_policy")


class Columns(dict[str, np.ndarray]):
    """(rows, n_envs, ...) arrays by name. Each is allocated at its first use, so a model that only predicts has none."""

    def __init__(self, n_rows: int, n_envs: int, actions: ActionEncoding) -> None:
        self._shape = (n_rows, n_envs)
        self._value_shapes = {None: (), "part": (len(actions.part_sizes),), "choice": (actions.n_choices,)}
        self._defaults: list[tuple[np.ndarray, bool]] = []
        self.basic: tuple[np.ndarray, ...] = ()  # the flat ``BASIC_COLUMNS``, while no other column is allocated
        # Views whose first axis is ``row * n_envs + env``. Until a column is allocated, its view is empty.
        self.flat: dict[str, np.ndarray] = {
            name: np.zeros((0, *self._value_shapes[column.value_axis]), column.dtype) for name, column in COLUMNS.items()
        }

    def __missing__(self, name: str) -> np.ndarray:
        if name in REQUIRED_COLUMNS:  # kernels read the required columns together
            for required_name in REQUIRED_COLUMNS:
                self._allocate_column(required_name)
        else:
            self._allocate_column(name)
        return self[name]

    def _allocate_column(self, name: str) -> None:
        column = COLUMNS[name]
        array: np.ndarray = np.zeros((*self._shape, *self._value_shapes[column.value_axis]), column.dtype)
        self[name] = array
        self.flat[name] = array.reshape(-1, *array.shape[2:])
        self.basic = tuple(map(self.flat.__getitem__, BASIC_COLUMNS)) if self.keys() <= set(BASIC_COLUMNS) else ()
        if column.default is not None:
            self._defaults.append((array, column.default))
        if column.default:
            array.fill(column.default)

    def count_bytes_per_step(self, optional_names: Collection[str]) -> int:
        columns = [column for name, column in COLUMNS.items() if name in REQUIRED_COLUMNS or name in optional_names]
        return sum(np.dtype(column.dtype).itemsize * math.prod(self._value_shapes[column.value_axis]) for column in columns)

    def reset_optional_columns(self, row: int) -> None:
        for array, default in self._defaults:
            array[row] = default

    def read(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        """Return the values at ``indices``, each ``row * n_envs + env``; or None for a column that was never written."""
        return self.flat[name].take(indices, 0) if name in self else None
