"""Operations that take either NumPy arrays or tensors."""

from types import ModuleType
from typing import overload

import numpy as np
import torch as th

from sb3_dueling.type_aliases import Array


def get_array_module(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else th


@overload
def convert_like(values: Array, reference: th.Tensor) -> th.Tensor: ...
@overload
def convert_like(values: np.ndarray, reference: np.ndarray) -> np.ndarray: ...
@overload
def convert_like(values: Array, reference: Array) -> Array: ...
def convert_like(values: Array, reference: Array) -> Array:
    """Return ``values`` as a tensor on the device of ``reference``, unless that is a NumPy array."""
    return values if isinstance(reference, np.ndarray) else th.as_tensor(values, device=reference.device)
