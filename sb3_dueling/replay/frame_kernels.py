"""Numba kernels that deduplicate and copy frames. A frame is a contiguous uint8 vector."""

import ctypes

import numpy as np
from numba import carray

from sb3_dueling.jit import as_pointer, exact_kernel, subroutine, subroutine_with_fallback

_BLOCK_BYTES = 512  # compared in SIMD lanes between two checks for an early exit
NO_SLOT = -1


@subroutine_with_fallback(np.array_equal)
def _are_equal(frame: np.ndarray, other_frame: np.ndarray) -> bool:
    for start in range(0, len(frame), _BLOCK_BYTES):
        difference = np.uint8(0)
        for index in range(np.uintp(start), np.uintp(min(start + _BLOCK_BYTES, len(frame)))):
            difference = np.uint8(difference | (frame[index] ^ other_frame[index]))
        if difference:
            return False
    return True


@subroutine_with_fallback(lambda source, destination: np.copyto(destination, source))
def _copy_frame(source: np.ndarray, destination: np.ndarray) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@subroutine
def _find_entry(frame: np.ndarray, cache: np.ndarray, cache_slots: np.ndarray, expected_entry: int) -> int:
    """Return the cache entry that equals ``frame``, or -1."""
    if _are_equal(frame, cache[expected_entry]):
        return expected_entry
    for entry in range(len(cache)):
        if entry != expected_entry and cache_slots[entry] != NO_SLOT and _are_equal(frame, cache[entry]):
            return entry
    return -1


@exact_kernel
def assign_slots(
    obs: np.ndarray,
    next_obs: np.ndarray,
    cache: np.ndarray,
    cache_slots: np.ndarray,
    last_entries: np.ndarray,
    free_slots: np.ndarray,
    n_free: int,
    n_slots: int,
    slots: np.ndarray,
    new_slots: np.ndarray,
    new_frames: np.ndarray,
) -> int:
    """
    Give each frame of a transition the slot of an equal cached frame, or a new slot. Return the number of new slots.

    :param obs: (n_envs, n_frames, frame_bytes), like ``next_obs``
    :param cache: (n_envs, 1 + 3 * n_frames, frame_bytes). Entry 0 is the zero frame. Between calls, the other entries in use
        are the distinct frames of the last ``next_obs``.
    :param cache_slots: The slot of each cache entry, or ``NO_SLOT`` for an unused entry
    :param last_entries: (n_envs, n_frames), the cache entries of the last ``next_obs``
    :param free_slots: A stack of height ``n_free``. Once it is empty, slots are numbered from ``n_slots`` on.
    :param slots: Output, (2, n_envs, n_frames), for ``obs`` and ``next_obs``
    :param new_slots: Output, the slots to write
    :param new_frames: Output, their frames
    """
    n_envs, n_frames = last_entries.shape
    entries = np.empty(2 * n_frames, np.int64)
    n_new = 0
    for env in range(n_envs):
        for index in range(2 * n_frames):
            is_next, position = divmod(index, n_frames)
            frame = next_obs[env, position] if is_next else obs[env, position]
            # Typically obs repeats the last next_obs, and next_obs is obs shifted by one frame.
            expected_entry = entries[min(position + 1, n_frames - 1)] if is_next else last_entries[env, position]
            entry = _find_entry(frame, cache[env], cache_slots[env], expected_entry)
            if entry < 0:
                entry = cache_slots[env].argmin()
                new_slots[n_new] = free_slots[n_free - 1 - n_new] if n_new < n_free else n_slots + n_new - n_free
                cache_slots[env, entry] = new_slots[n_new]
                _copy_frame(frame, cache[env, entry])
                _copy_frame(frame, new_frames[n_new])
                n_new += 1
            entries[index] = entry
            slots[is_next, env, position] = cache_slots[env, entry]
        for entry in range(1, cache_slots.shape[1]):
            cache_slots[env, entry] = NO_SLOT
        for position in range(n_frames):
            last_entries[env, position] = entries[n_frames + position]
            cache_slots[env, entries[n_frames + position]] = slots[1, env, position]
    return n_new


@exact_kernel
def replace_references(
    slots: np.ndarray,
    obs_slots: np.ndarray,
    next_obs_slots: np.ndarray,
    reference_counts: np.ndarray,
    free_slots: np.ndarray,
    n_free: int,
) -> int:
    """Write ``slots`` to ``obs_slots`` and ``next_obs_slots``, and free the slots that lose their last reference."""
    for slot in slots.flat:
        reference_counts[slot] += 1
    for is_next, row in enumerate((obs_slots, next_obs_slots)):
        for env, position in np.ndindex(row.shape):
            slot = row[env, position]
            row[env, position] = slots[is_next, env, position]
            if slot:
                reference_counts[slot] -= 1
                if reference_counts[slot] == 0:
                    free_slots[n_free] = slot
                    n_free += 1
    return n_free


def _view_memory_with_ctypes(address: int, n_bytes: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * n_bytes).from_address(int(address)))


@subroutine_with_fallback(_view_memory_with_ctypes)
def _view_memory(address: int, n_bytes: int) -> np.ndarray:
    return carray(as_pointer(address), n_bytes, np.uint8)  # type: ignore[call-arg]


@subroutine
def _get_frame(addresses: np.ndarray, chunk_length: int, slot: int, frame_bytes: int) -> np.ndarray:
    chunk, offset = divmod(np.intp(slot), chunk_length)
    return _view_memory(addresses[chunk] + offset * frame_bytes, frame_bytes)


@exact_kernel
def gather_frames(addresses: np.ndarray, chunk_length: int, slots: np.ndarray, frames: np.ndarray) -> None:
    """Fill ``frames`` from the chunks that start at ``addresses``."""
    for index, slot in enumerate(slots):
        _copy_frame(_get_frame(addresses, chunk_length, slot, frames.shape[1]), frames[index])


@exact_kernel
def scatter_frames(addresses: np.ndarray, chunk_length: int, slots: np.ndarray, frames: np.ndarray) -> None:
    """The inverse of ``gather_frames``."""
    for index, slot in enumerate(slots):
        _copy_frame(frames[index], _get_frame(addresses, chunk_length, slot, frames.shape[1]))
