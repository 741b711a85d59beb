"""The batch of transitions that a learner trains on, and its transfer between host and device."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_dueling.actions import ActionEncoding
from sb3_dueling.td import Array

ILLEGAL_PENALTY = 0.1


class Batch(NamedTuple):
    """Transitions as NumPy arrays, or as tensors where they already are on the device."""

    observations: Array  # (batch, *shape), or a dict of those
    actions: Array  # zero-based, as in ``ActionEncoding``
    next_observations: Array  # where each n-step window ends
    returns: Array  # (batch,), the discounted rewards of the window
    discounts: Array  # (batch,), gamma^k, or 0 after a termination
    weights: Array  # (batch,), importance weights
    next_masks: Array | None = None  # (batch, actions), the legal actions at the end of the window
    masks: Array | None = None  # (batch, actions), the legal actions at its start
    cql_masks: Array | None = None  # (batch, actions): the CQL penalty ranks all other actions below these
    cql_weights: Array | None = None  # (batch,), the weight of that penalty

    def penalize_illegal_actions(self) -> "Batch":
        """Add the penalty that ranks illegal actions below legal ones. No other loss term trains their values."""
        cql_weights = ILLEGAL_PENALTY * self.weights
        if self.cql_weights is not None:
            return self._replace(cql_weights=np.maximum(self.cql_weights, cql_weights))
        return self if self.masks is None else self._replace(cql_masks=self.masks, cql_weights=cql_weights)

    def slice_rows(self, rows: slice) -> "Batch":
        select_rows = itemgetter(rows)  # plain arrays bypass map_arrays, which saves a call each
        return Batch(*[field[rows] if type(field) is np.ndarray else map_arrays(select_rows, field) for field in self])


def map_arrays(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to each array of an observation or a batch, along with its counterparts in ``others``."""
    if isinstance(first, dict):
        return {key: map_arrays(function, value, *(other[key] for other in others)) for key, value in first.items()}
    if isinstance(first, Batch):
        return Batch(*(map_arrays(function, *fields) for fields in zip(first, *others, strict=True)))
    return None if first is None else function(first, *others)


def to_numpy(arrays: Any) -> Any:
    if type(arrays) is np.ndarray:
        return arrays
    return map_arrays(lambda array: array.numpy(force=True) if isinstance(array, th.Tensor) else array, arrays)


@cache
def get_torch_dtype(dtype: np.dtype) -> th.dtype:
    return th.from_numpy(np.empty(0, dtype)).dtype


def to_device(arrays: Any, device: th.device) -> Any:
    def upload_array(array: Array) -> th.Tensor:
        if not isinstance(array, np.ndarray):
            return array.to(device)
        if device.type != "cuda":
            flags = array.flags
            tensor = th.from_numpy(array if flags.c_contiguous and flags.writeable else array.copy())
            return tensor if device.type == "cpu" else tensor.to(device)
        # From pinned memory the copy is asynchronous. NumPy fills it, since PyTorch's threads would compete with the envs.
        staging = th.empty(array.shape, dtype=get_torch_dtype(array.dtype), device="cpu", pin_memory=True)
        staging.numpy()[...] = array
        return staging.to(device, non_blocking=True)

    return map_arrays(upload_array, arrays)


def start_download(tensor: th.Tensor) -> Callable[[], np.ndarray]:
    """Enqueue a copy to the host, after which ``tensor`` may be overwritten. The returned function waits for the copy."""
    if not tensor.is_cuda:
        return tensor.to("cpu", copy=True).numpy
    staging = th.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    event = th.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> np.ndarray:
        event.synchronize()
        return staging.numpy()

    return wait_for_copy


def convert_samples(samples: Any, gamma: float | None, actions: ActionEncoding) -> Batch:
    """Convert the result of an SB3 replay buffer's ``sample``."""
    rewards = samples.rewards.float().flatten()
    discounts, weights, *masks = (getattr(samples, name, None) for name in ("discounts", "weights", "next_masks", "masks"))
    return Batch(
        samples.observations,
        actions.from_env(samples.actions.long()),
        samples.next_observations,
        rewards,
        (1 - samples.dones.float().flatten()) * (gamma if discounts is None else discounts.float().flatten()),
        th.ones_like(rewards) if weights is None else weights.float().flatten(),
        *(None if mask is None else actions.to_output_masks(mask.bool().expand(len(rewards), -1)) for mask in masks),
    )
