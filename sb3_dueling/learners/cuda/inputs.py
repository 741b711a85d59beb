"""The input tensors of a graph, which must keep their addresses between replays."""

from collections.abc import Hashable

import numpy as np
import torch as th

from sb3_dueling.batch import Batch, get_torch_dtype, map_arrays
from sb3_dueling.type_aliases import Array, Inputs

ALIGNMENT = 256  # bytes, as of CUDA's own allocations


def get_signature(inputs: Inputs | Batch) -> Hashable:
    """Return a key that is equal for inputs that fit the same ``StaticInputs``."""
    is_missing = tuple(field is None for field in inputs) if isinstance(inputs, tuple) else ()
    return is_missing, *((array.shape, array.dtype) for array in _flatten(inputs))


def _flatten(inputs: Inputs | Batch) -> list[Array]:
    arrays: list[Array] = []
    map_arrays(arrays.append, inputs)
    return arrays


class StaticInputs:
    """
    ``tensors`` has the structure of ``example``, a batch or observations, and starts as zeros.
    Those for NumPy arrays are views of one buffer, so that a single copy from pinned memory fills them all.
    """

    def __init__(self, example: Inputs | Batch, device: th.device) -> None:
        self._byte_ranges: list[slice] = []
        n_bytes = 0
        for array in _flatten(example):
            if isinstance(array, np.ndarray):
                self._byte_ranges.append(slice(n_bytes, n_bytes + array.nbytes))
                n_bytes += array.nbytes + -array.nbytes % ALIGNMENT
        self._buffer = th.zeros(n_bytes, dtype=th.uint8, device=device)
        byte_ranges = iter(self._byte_ranges)

        def allocate_tensor(array: Array) -> th.Tensor:
            if isinstance(array, np.ndarray):
                return self._buffer[next(byte_ranges)].view(get_torch_dtype(array.dtype)).view(array.shape)
            return th.zeros_like(array, device=device)

        self.tensors = map_arrays(allocate_tensor, example)

    def load(self, inputs: Inputs | Batch) -> None:
        """Enqueue the copies. PyTorch's pinned allocator does not reuse the staging memory until they are complete."""
        staging = th.empty(len(self._buffer), dtype=th.uint8, device="cpu", pin_memory=self._buffer.is_cuda)
        staging_bytes = staging.numpy()
        byte_ranges = iter(self._byte_ranges)

        def copy_array(tensor: th.Tensor, array: Array) -> None:
            if isinstance(array, np.ndarray):
                staging_bytes[next(byte_ranges)].view(array.dtype).reshape(array.shape)[...] = array
            else:
                tensor.copy_(array)

        map_arrays(copy_array, self.tensors, inputs)
        self._buffer.copy_(staging, non_blocking=True)
