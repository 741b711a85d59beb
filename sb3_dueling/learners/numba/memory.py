"""Kernels access tensors by address, since Numba recompiles for each length of a tuple of arrays."""

import math
from typing import Any

import numpy as np
import torch as th
from numba import carray
from torch import nn

from sb3_dueling.jit import as_pointer, subroutine
from sb3_dueling.learners.base import UnsupportedPolicyError


class AddressRegistry:
    """Returns the addresses of tensors, and holds references that keep their memory alive."""

    def __init__(self) -> None:
        self._views: list[np.ndarray] = []

    def __call__(self, tensor: th.Tensor | None, *shape: int) -> int:
        """Return the address of ``tensor``. If passed, ``shape`` is the shape that the kernel expects."""
        if tensor is None or (shape and tensor.shape != shape):
            raise UnsupportedPolicyError("a layer lacks a weight or a bias, or does not fit its input")
        if not (tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()):
            raise UnsupportedPolicyError("a parameter is not a contiguous float32 tensor on the CPU")
        self._views.append(tensor.detach().numpy())
        return tensor.data_ptr()


class GradientBuffer:
    """The gradients of a network, stored in one flat vector."""

    def __init__(self, network: nn.Module) -> None:
        sizes = [round_up_to_cache_line(parameter.numel()) for parameter in network.parameters()]
        self.vector = allocate_aligned(sum(sizes))
        self.vector.fill(0)
        self._unclaimed: dict[th.Tensor, th.Tensor] = dict(
            zip(network.parameters(), th.from_numpy(self.vector).split(sizes), strict=True)
        )
        self.claimed: dict[th.Tensor, th.Tensor] = {}

    def claim(self, parameter: th.Tensor) -> th.Tensor:
        """The gradient of ``parameter``, for the one layer that will fill it."""
        if parameter not in self._unclaimed:
            raise UnsupportedPolicyError("two layers share a parameter, or one has a weight that is not a parameter")
        self.claimed[parameter] = self._unclaimed.pop(parameter)[: parameter.numel()].view(parameter.shape)
        return self.claimed[parameter]


def round_up_to_cache_line(n_floats: int) -> int:
    """Round up to a multiple of 64 bytes."""
    return math.ceil(n_floats / 16) * 16


def allocate_aligned(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line, which NumPy does not guarantee."""
    return th.empty(shape, dtype=th.float32, device="cpu").numpy()


@subroutine
def view_floats(address: Any, shape: Any) -> np.ndarray:
    return carray(as_pointer(address), shape, np.float32)  # type: ignore[call-arg]


@subroutine
def get_address(array: np.ndarray) -> Any:
    return np.intp(array.ctypes.data)


@subroutine
def allocate_scratch(height: int, width: int) -> np.ndarray:
    """``allocate_aligned`` for kernels."""
    buffer = np.empty(height * width + 15, np.float32)
    start = -get_address(buffer) % 64 // 4
    return buffer[start : start + height * width].reshape(height, width)
