"""Storage that holds each frame of an image once."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th

from sb3_dueling.batch import to_numpy
from sb3_dueling.replay import pools
from sb3_dueling.replay.frame_kernels import NO_SLOT, assign_slots, replace_references
from sb3_dueling.replay.pools import CompressedPool, DevicePool, FramePool, HostPool
from sb3_dueling.replay.storage import select_rows
from sb3_dueling.type_aliases import Array

# New frames per step are estimated once this many steps are stored, and for a device pool this many rows.
MIN_ESTIMATE_STEPS = MIN_ESTIMATE_ROWS = 100
SLOT_OVERHEAD = 16  # bytes for a reference count and an entry of the free stack, in arrays that double


class FrameStorage:
    """
    An observation is a list of slots in a pool, one for each of its frames (colour planes count as frames).

    A frame is shared only if its bytes equal those of a frame in the same or the previous transition of its env.
    Nothing is assumed about stack depth, padding or episode ends, so a read returns exactly what was written.
    Slot 0 always holds the zero frame: the usual padding, and the content of unwritten rows.

    :param axis: The axis to split into frames, or None to store an observation as one frame
    """

    def __init__(
        self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: np.dtype, axis: int | None, compress: bool
    ) -> None:
        self.n_envs = n_envs
        self.shape = shape
        self.dtype = dtype
        self.channels_last = axis == 2
        self.n_frames = 1 if axis is None else shape[axis]
        self.frame_bytes = math.prod(shape) // self.n_frames * dtype.itemsize
        self.obs_entries = np.zeros((n_rows, n_envs, self.n_frames), np.int32)
        self.next_obs_entries = np.zeros((n_rows, n_envs, self.n_frames), np.int32)
        self.pool: FramePool = (CompressedPool if compress else HostPool)(self.frame_bytes)
        self.pool.extend([np.zeros((1, self.frame_bytes), np.uint8)])
        self._reference_counts = np.zeros(1, np.int32)
        self._free_slots = np.zeros(1, np.int32)  # a stack of height _n_free_slots
        self._n_free_slots = 0

        # See assign_slots() for these.
        self._cache = np.zeros((n_envs, 1 + 3 * self.n_frames, self.frame_bytes), np.uint8)
        self._cache_slots = np.full(self._cache.shape[:2], NO_SLOT)
        self._cache_slots[:, 0] = 0
        self._last_entries = np.zeros((n_envs, self.n_frames), np.int64)
        self._row_slots = np.zeros((2, n_envs, self.n_frames), np.int32)
        self._new_slots = np.zeros(self._row_slots.size, np.int64)
        self._new_frames = np.zeros((self._row_slots.size, self.frame_bytes), np.uint8)

    @property
    def observations(self) -> "FrameView":
        return FrameView(self, self.obs_entries)

    @property
    def next_observations(self) -> "FrameView":
        return FrameView(self, self.next_obs_entries)

    @property
    def n_used_slots(self) -> int:
        return self.pool.n_slots - self._n_free_slots

    def write(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        max_slots = self.pool.n_slots + len(self._new_slots)
        if max_slots > len(self._reference_counts):
            self._reference_counts = np.pad(self._reference_counts, (0, max_slots))
            self._free_slots = np.pad(self._free_slots, (0, max_slots))
        n_new_frames = assign_slots(
            self._split_frames(obs),
            self._split_frames(next_obs),
            self._cache,
            self._cache_slots,
            self._last_entries,
            self._free_slots,
            self._n_free_slots,
            self.pool.n_slots,
            self._row_slots,
            self._new_slots,
            self._new_frames,
        )
        if n_new_frames:
            self._write_frames(self._new_slots[:n_new_frames], self._new_frames[:n_new_frames])
        n_free = max(self._n_free_slots - n_new_frames, 0)
        self._n_free_slots = replace_references(
            self._row_slots,
            self.obs_entries[row],
            self.next_obs_entries[row],
            self._reference_counts,
            self._free_slots,
            n_free,
        )

    def _split_frames(self, obs: np.ndarray) -> np.ndarray:
        obs = np.asarray(obs, self.dtype).reshape(self.n_envs, *self.shape)
        frames = obs.transpose(0, 3, 1, 2) if self.channels_last else obs
        return np.ascontiguousarray(frames).reshape(self.n_envs, self.n_frames, -1).view(np.uint8)

    def _write_frames(self, slots: np.ndarray, frames: np.ndarray) -> None:
        n_slots = self.n_used_slots + len(slots)
        if isinstance(self.pool, DevicePool) and n_slots > len(self.pool.frames):
            self._allocate_device_pool(n_slots * 5 // 4, self.pool.frames.device)
        try:
            self.pool.write(slots, frames)
        except th.OutOfMemoryError:
            self.move_to_host()
            self.pool.write(slots, frames)

    def read(self, start_indices: np.ndarray, end_indices: np.ndarray) -> tuple[Array, Array]:
        slots = np.concatenate(
            [
                self.obs_entries.reshape(-1, self.n_frames)[start_indices],
                self.next_obs_entries.reshape(-1, self.n_frames)[end_indices],
            ]
        )
        observations = self.read_observations(slots)
        return observations[: len(start_indices)], observations[len(start_indices) :]

    def read_observations(self, slots: np.ndarray) -> Array:
        """(..., n_frames) slots -> (..., *shape) observations"""
        try:
            frames = self.pool.read(slots.ravel())
        except th.OutOfMemoryError:
            self.move_to_host()
            frames = self.pool.read(slots.ravel())
        frames = frames.view(self.dtype) if isinstance(frames, np.ndarray) else frames
        if self.channels_last:
            return frames.reshape(*slots.shape, *self.shape[:2]).swapaxes(-3, -2).swapaxes(-2, -1)
        return frames.reshape(*slots.shape[:-1], *self.shape)

    def resize(self, rows: np.ndarray, n_rows: int) -> None:
        self.obs_entries = select_rows(self.obs_entries, rows, n_rows)
        self.next_obs_entries = select_rows(self.next_obs_entries, rows, n_rows)
        self._count_references(len(rows))

    def _count_references(self, n_rows: int) -> None:
        slots = np.concatenate([self.obs_entries[:n_rows].ravel(), self.next_obs_entries[:n_rows].ravel(), [0]])
        self._reference_counts = np.bincount(slots, minlength=self.pool.n_slots).astype(np.int32)
        free_slots = np.flatnonzero(self._reference_counts == 0).astype(np.int32)
        self._n_free_slots = len(free_slots)
        self._free_slots = np.pad(free_slots, (0, self.pool.n_slots - self._n_free_slots))

    def move_to(self, device: th.device, n_stored: int, n_steps: int) -> None:
        """Keep uncompressed uint8 frames on ``device`` if those of ``n_steps`` steps fit there, and else on the host."""
        if isinstance(self.pool, DevicePool) and self.pool.frames.device.type != device.type:
            self.move_to_host()
        if self.dtype != np.uint8 or isinstance(self.pool, CompressedPool):
            return
        # The shape does not determine the new frames per step: three planes may be a stack, or the colours of one image.
        n_estimate_steps = MIN_ESTIMATE_ROWS * self.n_envs
        if n_stored >= n_estimate_steps:
            n_slots = min_final_slots = self.n_used_slots * n_steps // n_stored
        else:
            n_slots = min(n_steps, n_estimate_steps)
            min_final_slots = n_steps
        if isinstance(self.pool, HostPool) and min_final_slots * self.frame_bytes > pools.get_device_memory_budget(device):
            return
        if isinstance(self.pool, DevicePool) and self.pool.n_slots * 8 < len(self.pool.frames) < n_slots:
            self.move_to_host()  # few frames are copied, and the device does not hold two large pools at once
        if not isinstance(self.pool, DevicePool) or n_slots > len(self.pool.frames):
            self._allocate_device_pool(max(n_slots, self.pool.n_slots) * 17 // 16 + 1, device)

    def _allocate_device_pool(self, capacity: int, device: th.device) -> None:
        if capacity * self.frame_bytes <= pools.get_device_memory_budget(device):
            with suppress(th.OutOfMemoryError):  # another process may have allocated since, or this one may have a quota
                pool = DevicePool(self.frame_bytes, capacity, device)
                pool.copy_from(self.pool)
                self.pool = pool
                return
        self.move_to_host()

    def move_to_host(self) -> None:
        if isinstance(self.pool, DevicePool):
            self.set_compression(False)

    def set_compression(self, compress: bool) -> None:
        pool = (CompressedPool if compress else HostPool)(self.frame_bytes)
        pool.extend(self.pool.iterate_chunks())
        self.pool = pool

    def estimate_host_bytes_per_step(self, n_stored: int) -> float:
        """Estimate from the stored steps. If ``n_stored`` is too small, return the minimum for one new frame a step."""
        if isinstance(self.pool, DevicePool):
            return 0
        if n_stored < max(MIN_ESTIMATE_STEPS, 4 * self.n_envs):
            return 0 if isinstance(self.pool, CompressedPool) else self.frame_bytes
        # The first stack of each env is a fixed cost, which would inflate an estimate from few rows.
        n_frames = self.n_used_slots - len(np.union1d(self.obs_entries[0], [0]))
        return n_frames / n_stored * (self.pool.host_bytes_per_frame + SLOT_OVERHEAD)

    def state_dict(self, n_rows: int) -> dict[str, Any]:
        """``frames`` has an LZ4 block for each slot, or buffers that each hold any number of consecutive frames."""
        return dict(
            current=self.obs_entries[:n_rows],
            next=self.next_obs_entries[:n_rows],
            frames=self.pool.serialize(),
            compressed=isinstance(self.pool, CompressedPool),
        )

    def load_state_dict(self, state: dict[str, Any], last_row: int) -> None:
        if state["compressed"]:
            self.pool = CompressedPool(self.frame_bytes, state["frames"])
        else:
            self.pool = HostPool(self.frame_bytes)
            self.pool.adopt(np.frombuffer(chunk, np.uint8).reshape(-1, self.frame_bytes) for chunk in state["frames"])
        n_rows = len(state["current"])
        self.obs_entries[:n_rows] = state["current"]
        self.next_obs_entries[:n_rows] = state["next"]
        self._count_references(n_rows)
        # Refill the cache, so that a continued episode is not detected as a discontinuity.
        for env, slots in enumerate(self.next_obs_entries[last_row]):
            distinct_slots, entries = np.unique([0, *slots], return_inverse=True)
            self._cache[env, : len(distinct_slots)] = self.pool.read(distinct_slots)
            self._cache_slots[env, : len(distinct_slots)] = distinct_slots
            self._last_entries[env] = entries[1:]


class FrameView:
    """Indexes like SB3's (rows, n_envs, *shape) array, and assembles only the requested observations."""

    def __init__(self, storage: FrameStorage, slots: np.ndarray) -> None:
        self._storage = storage
        self._slots = slots
        self.shape = (*slots.shape[:2], *storage.shape)
        self.dtype = storage.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: object) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        split_axis = next((axis for axis, part in enumerate(index[:2]) if part is Ellipsis), 2)
        slots = self._slots[index[:split_axis]]
        observations = to_numpy(self._storage.read_observations(slots))
        observations.flags.writeable = False  # it is a copy, so a write would be lost
        return observations[(slice(None),) * (slots.ndim - 1) * (split_axis == 2) + index[split_axis:]]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype)
