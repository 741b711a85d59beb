"""Storage for one array of the observation."""

import math
from typing import Any, Protocol

import numpy as np
import torch as th

# Below this size, the bookkeeping for a frame costs more than deduplication saves.
MIN_FRAME_BYTES = 256


def find_frame_axis(shape: tuple[int, ...], dtype: np.dtype) -> int | None:
    """Return the axis along which an image splits into frames, or None if ``shape`` is not an image."""
    if len(shape) < 3:
        return None
    axis = 2 if len(shape) == 3 and shape[2] < shape[0] else 0
    return axis if math.prod(shape) // shape[axis] * dtype.itemsize >= MIN_FRAME_BYTES else None


def select_rows(array: np.ndarray, rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Return an array of ``n_rows`` rows that begins with ``array[rows]``. The rest is zeros, and takes no memory yet."""
    selected = np.zeros((n_rows, *array.shape[1:]), array.dtype)
    selected[: len(rows)] = array[rows]
    return selected


class Storage(Protocol):
    """``current`` and ``next`` are (rows, n_envs, ...) arrays whose entries are equal where the observations are."""

    current: np.ndarray
    next: np.ndarray

    @property
    def observations(self) -> Any: ...

    @property
    def next_observations(self) -> Any: ...

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None: ...

    def read(
        self, start_indices: np.ndarray, end_indices: np.ndarray
    ) -> tuple[np.ndarray | th.Tensor, np.ndarray | th.Tensor]:
        """Return the observations at ``start_indices``, and the next observations at ``end_indices``."""
        ...

    def resize(self, rows: np.ndarray, n_rows: int) -> None:
        """Keep ``rows``, in that order, at the start of a storage with ``n_rows`` rows."""

    def state_dict(self, n_rows: int) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], last_row: int) -> None: ...


class ArrayStorage:
    """Complete observations, as in SB3."""

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._row_shape = (n_envs, *shape)
        self._set_arrays(np.zeros((n_rows, *self._row_shape), dtype), np.zeros((n_rows, *self._row_shape), dtype))

    def _set_arrays(self, observations: np.ndarray, next_observations: np.ndarray) -> None:
        self.current = self.observations = observations
        self.next = self.next_observations = next_observations
        flat_shape = (len(observations) * self._row_shape[0], *self._row_shape[1:])
        self._flat_current = observations.reshape(flat_shape)
        self._flat_next = next_observations.reshape(flat_shape)
        self.matrices = self._flat_current.reshape(flat_shape[0], -1), self._flat_next.reshape(flat_shape[0], -1)

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        shape = self._row_shape
        self.current[row] = obs if getattr(obs, "shape", None) == shape else np.reshape(obs, shape)
        self.next[row] = next_obs if getattr(next_obs, "shape", None) == shape else np.reshape(next_obs, shape)

    def read(self, start_indices: np.ndarray, end_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._flat_current.take(start_indices, 0), self._flat_next.take(end_indices, 0)

    def resize(self, rows: np.ndarray, n_rows: int) -> None:
        self._set_arrays(select_rows(self.current, rows, n_rows), select_rows(self.next, rows, n_rows))

    def state_dict(self, n_rows: int) -> dict[str, Any]:
        return dict(current=self.current[:n_rows], next=self.next[:n_rows])

    def load_state_dict(self, state: dict[str, Any], last_row: int) -> None:
        for name in ("current", "next"):
            saved = state.pop(name)
            getattr(self, name)[: len(saved)] = saved
