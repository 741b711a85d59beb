"""Frame pools: numbered slots of equal size in host memory, compressed or not, or on a device."""

import threading
from collections.abc import Iterable, Iterator
from pickle import PickleBuffer
from typing import SupportsIndex

import numpy as np
import torch as th

from sb3_dueling.batch import to_device
from sb3_dueling.replay.frame_kernels import gather_frames, scatter_frames
from sb3_dueling.type_aliases import Array

CHUNK_BYTES = 2**24  # the unit in which frames are allocated on the host, saved, and moved between pools
# The header of a bytes object and its list entry.
COMPRESSED_FRAME_OVERHEAD = 48


class FramePool:
    """Subclasses take and return frames as uint8, (len(slots), frame_bytes)."""

    def __init__(self, frame_bytes: int) -> None:
        self.frame_bytes = frame_bytes
        self.chunk_length = max(CHUNK_BYTES // frame_bytes, 1)
        self.n_slots = 0  # the highest slot that was written, plus 1

    def write(self, slots: np.ndarray, frames: np.ndarray) -> None:
        raise NotImplementedError

    def read(self, slots: np.ndarray) -> Array:
        raise NotImplementedError

    def read_chunk(self, start: int) -> np.ndarray:
        """Return up to ``chunk_length`` frames from slot ``start`` on, in host memory."""
        return np.asarray(self.read(np.arange(start, min(start + self.chunk_length, self.n_slots))))

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        return map(self.read_chunk, range(0, self.n_slots, self.chunk_length))

    def extend(self, chunks: Iterable[np.ndarray]) -> None:
        for chunk in chunks:
            self.write(np.arange(self.n_slots, self.n_slots + len(chunk)), chunk)

    def serialize(self) -> list:
        """Return the frames as a list that pickles without a copy of the pool."""
        return list(self.iterate_chunks())

    @property
    def host_bytes_per_frame(self) -> float:
        return self.frame_bytes


class HostPool(FramePool):
    """A list of arrays, so that the pool grows without a copy and takes memory only as frames arrive."""

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(frame_bytes)
        self._chunks: list[np.ndarray] = []
        self._addresses = np.zeros(0, np.intp)
        self._preallocation: tuple[np.ndarray, threading.Thread] | None = None

    def _allocate_chunk(self) -> np.ndarray:
        """From the second chunk on, a thread writes to the next one in advance: page faults cost more than storing."""
        shape = (self.chunk_length, self.frame_bytes)
        if self._preallocation:
            chunk, thread = self._preallocation
            thread.join()
        else:
            chunk = np.empty(shape, np.uint8)
        if self._chunks:
            next_chunk = np.empty(shape, np.uint8)
            thread = threading.Thread(target=next_chunk.fill, args=(0,), name="sb3_dueling")
            thread.start()
            self._preallocation = next_chunk, thread
        return chunk

    def _append_chunk(self, chunk: np.ndarray) -> None:
        self._chunks.append(chunk)
        self._addresses = np.append(self._addresses, chunk.ctypes.data)

    def write(self, slots: np.ndarray, frames: np.ndarray) -> None:
        n_slots = max(self.n_slots, int(slots.max()) + 1)
        while len(self._chunks) * self.chunk_length < n_slots:
            self._append_chunk(self._allocate_chunk())
        scatter_frames(self._addresses, self.chunk_length, slots, frames)
        self.n_slots = n_slots

    def read(self, slots: np.ndarray) -> np.ndarray:
        frames = np.empty((len(slots), self.frame_bytes), np.uint8)
        gather_frames(self._addresses, self.chunk_length, slots, frames)
        return frames

    def read_chunk(self, start: int) -> np.ndarray:
        return self._chunks[start // self.chunk_length][: self.n_slots - start]

    def adopt(self, chunks: Iterable[np.ndarray]) -> None:
        """Like ``extend``, but take ownership of full chunks, so that loading a file does not hold its frames twice."""
        for chunk in chunks:
            is_aligned = self.n_slots == len(self._chunks) * self.chunk_length
            if is_aligned and len(chunk) == self.chunk_length and chunk.flags.writeable:
                self._append_chunk(chunk)
                self.n_slots += len(chunk)
            else:
                self.extend([chunk])


class CompressedPool(FramePool):
    """One LZ4 block for each frame."""

    def __init__(self, frame_bytes: int, blocks: Iterable[bytes] = ()) -> None:
        super().__init__(frame_bytes)
        try:
            import lz4.block
        except ImportError as error:
            raise ValueError("`compress_frames=True` needs the lz4 package: pip install lz4") from error
        self._compress = lz4.block.compress
        self._decompress = lz4.block.decompress
        self._blocks = list(blocks)
        self._n_bytes = sum(map(len, self._blocks))
        self.n_slots = len(self._blocks)

    def write(self, slots: np.ndarray, frames: np.ndarray) -> None:
        self.n_slots = max(self.n_slots, int(slots.max()) + 1)
        self._blocks += [b""] * (self.n_slots - len(self._blocks))
        for slot, block in zip(slots.tolist(), map(self._compress, frames), strict=True):
            self._n_bytes += len(block) - len(self._blocks[slot])
            self._blocks[slot] = block

    def read(self, slots: np.ndarray) -> np.ndarray:
        slot_list = slots.tolist()
        frames = {slot: self._decompress(self._blocks[slot]) for slot in set(slot_list)}
        return np.frombuffer(bytearray().join(map(frames.__getitem__, slot_list)), np.uint8).reshape(-1, self.frame_bytes)

    def serialize(self) -> list[bytes]:
        return self._blocks

    @property
    def host_bytes_per_frame(self) -> float:
        return self._n_bytes / self.n_slots + COMPRESSED_FRAME_OVERHEAD


class DevicePool(FramePool):
    """One tensor, so that each frame is uploaded once and a batch is gathered on the device."""

    def __init__(self, frame_bytes: int, capacity: int, device: th.device) -> None:
        super().__init__(frame_bytes)
        self.frames = th.empty((capacity, frame_bytes), dtype=th.uint8, device=device)

    def write(self, slots: np.ndarray, frames: np.ndarray) -> None:
        device = self.frames.device
        self.frames.index_copy_(0, to_device(slots, device), to_device(frames, device))
        self.n_slots = max(self.n_slots, int(slots.max()) + 1)

    def read(self, slots: np.ndarray) -> th.Tensor:
        return self.frames.index_select(0, to_device(slots, self.frames.device))

    def read_chunk(self, start: int) -> np.ndarray:
        # A slice allocates nothing on the device, whose memory may be exhausted.
        return self.frames[start : min(start + self.chunk_length, self.n_slots)].to("cpu", copy=True).numpy()

    def copy_from(self, pool: FramePool) -> None:
        if isinstance(pool, DevicePool):
            self.frames[: pool.n_slots] = pool.frames[: pool.n_slots]
            self.n_slots = pool.n_slots
        else:
            self.extend(pool.iterate_chunks())

    def serialize(self) -> list:
        open_buffers: list[PickleBuffer] = []
        return [_DeferredChunk(self, start, open_buffers) for start in range(0, self.n_slots, self.chunk_length)]

    @property
    def host_bytes_per_frame(self) -> float:
        return 0


class _DeferredChunk:
    """Pickles as an array that is downloaded only when it is written, so that the host holds one chunk at a time."""

    def __init__(self, pool: DevicePool, start: int, open_buffers: list[PickleBuffer]) -> None:
        self._pool = pool
        self._start = start
        self._open_buffers = open_buffers

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        # The pickler's memo keeps every written object alive, but a PickleBuffer can release its memory.
        while self._open_buffers:
            self._open_buffers.pop().release()
        chunk = self._pool.read_chunk(self._start)
        if int(protocol) < 5:
            return np.asarray, (chunk,)
        self._open_buffers.append(PickleBuffer(chunk))
        return np.frombuffer, (self._open_buffers[0], "uint8")


def get_device_memory_budget(device: th.device) -> int:
    """Return the bytes that frames may take on ``device``: half of a GPU's free memory, leaving the rest to training."""
    if device.type != "cuda":
        return 0
    th.cuda.empty_cache()  # otherwise the frames of a deleted buffer count as used
    return th.cuda.mem_get_info(device)[0] // 2
