"""How many rows a replay buffer allocates for a run, and whether they fit in memory."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from sb3_dueling.replay import memory

if TYPE_CHECKING:
    from sb3_dueling.replay.buffer import PrioritizedReplayBuffer

# Upper bounds for each transition.
SUM_TREE_BYTES = 32
FRAME_INDEX_BYTES = 32


def plan_row_count(buffer: "PrioritizedReplayBuffer", n_new_steps: int) -> int:
    """Include a spare row, so that the buffer does not become full. Growth at least doubles it, so that copies are rare."""
    required_rows = buffer.size() + math.ceil(min(n_new_steps, buffer.max_capacity) / buffer.n_envs) + 1
    max_rows = buffer.max_capacity // buffer.n_envs
    if required_rows <= buffer.buffer_size or max_rows <= buffer.buffer_size:
        return buffer.buffer_size
    return min(max(required_rows, 2 * buffer.buffer_size), max_rows)


def reserve_capacity(buffer: "PrioritizedReplayBuffer", n_new_steps: int, columns: Collection[str]) -> None:
    """Resize ``buffer`` for a run and move its frames to its device if they fit there, or raise ``MemoryError``."""
    n_rows = plan_row_count(buffer, n_new_steps)
    capacity = n_rows * buffer.n_envs
    n_stored = buffer.n_stored
    n_steps = min(capacity, n_stored + n_new_steps)

    step_bytes = buffer.columns.count_bytes_per_step({*columns, *buffer.columns}) + SUM_TREE_BYTES * buffer.prioritized
    for shape, dtype, is_frame_storage in buffer.get_layout().values():
        step_bytes += FRAME_INDEX_BYTES if is_frame_storage else 2 * math.prod(shape) * dtype.itemsize
    is_allocated = n_rows == buffer.buffer_size and (n_stored or "storages" in vars(buffer))
    virtual_bytes = 0 if is_allocated else capacity * step_bytes
    # An array becomes resident as it is written, and mask columns are initialized completely.
    new_columns = [name for name in columns if name not in buffer.columns or not is_allocated]
    mask_bytes = buffer.columns.count_bytes_per_step(new_columns) - buffer.columns.count_bytes_per_step(())
    resident_bytes = (n_steps - n_stored) * step_bytes + (capacity - n_steps) * mask_bytes
    memory.check_available(resident_bytes, virtual_bytes, capacity)
    buffer.resize(capacity)

    frame_bytes = 0.0
    for storage in buffer.get_frame_storages():
        if buffer.accelerate:
            storage.move_to(buffer.device, n_stored, n_steps)
        frame_bytes += (n_steps - n_stored) * storage.estimate_host_bytes_per_step(n_stored)
    if frame_bytes:
        memory.check_available(resident_bytes + frame_bytes, frame_bytes, capacity)
