"""Inspects and validates observation spaces."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

from sb3_dueling.type_aliases import Inputs

type Key = str | None  # of a Dict space's subspace, or None for any other space

_NON_FINITE_ENV_OUTPUT = "Env {index} returned a non-finite {name}: {row}. It was not stored or trained on."
NON_FINITE_PREDICT_INPUT = "predict() got a non-finite {name} in row {index}: {row}."


def check_observation_space(space: spaces.Space) -> None:
    """Validate a result of ``flatten_space``."""
    subspaces = get_subspaces(space)
    if not subspaces:
        raise ValueError(f"observation_space={space} has no subspaces.")
    for key, subspace in subspaces.items():
        if not isinstance(subspace, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            name = "observation_space" if key is None else f"observation_space[{key!r}]"
            raise ValueError(
                f"{name}={subspace} is not supported: the network needs inputs of a fixed size, in Box, Discrete, "
                "MultiDiscrete or MultiBinary spaces. Pad or encode it with gymnasium.wrappers.TransformObservation."
            )


def get_subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Return the subspaces of a ``Dict`` space by key, or any other space under the key ``None``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def split_parts[Part](container: Part | Mapping[str, Part]) -> dict[Key, Part]:
    """Return a new dict of the parts of an observation, with the keys of ``get_subspaces``."""
    return dict(container) if isinstance(container, dict) else {None: container}  # type: ignore[dict-item]


def join_parts[Part](parts: Mapping[Key, Part]) -> Part | dict[str, Part]:
    """The inverse of ``split_parts``."""
    return parts.get(None, parts)  # type: ignore[return-value]


def get_part[Part](container: Part | Mapping[str, Part], key: Key) -> Part:
    return container if key is None else container[key]  # type: ignore[index, return-value]


class FeatureSlice(NamedTuple):
    key: Key
    space: spaces.Space
    columns: slice


def get_feature_slices(observation_space: spaces.Space, widths: Mapping[Key, int] | None = None) -> list[FeatureSlice]:
    """Return the feature columns of each subspace. ``widths`` overrides the flattened size by key."""
    feature_slices = []
    stop = 0
    for key, space in get_subspaces(observation_space).items():
        start = stop
        stop += (widths or {}).get(key, int(get_flattened_obs_dim(space)))
        feature_slices.append(FeatureSlice(key, space, slice(start, stop)))
    return feature_slices


def get_category_counts(space: spaces.Space) -> list[int]:
    """Return the size of each one-hot encoding that SB3 applies to ``space``, if any."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [int(space.n)] if isinstance(space, spaces.Discrete) else []


def check_finite(name: str, values: Any, template: str = _NON_FINITE_ENV_OUTPUT) -> None:
    """Raise ``ValueError`` if the batch ``values`` contains NaN or infinity."""
    if isinstance(values, dict):
        for key, part in values.items():
            check_finite(f"{name} (key {key!r})", part, template)
    # A sum is finite only if all its terms are, and for a few values Python's is the fastest test.
    elif values.dtype.kind == "f" and not (values.size <= 32 and math.isfinite(sum(values.ravel().tolist()))):
        is_finite = np.isfinite(values)
        if np.count_nonzero(is_finite) < is_finite.size:
            index = is_finite.reshape(len(values), -1).all(axis=1).argmin()
            raise ValueError(template.format(index=index, name=name, row=values[index]))


class CategoryValidator:
    """Checks the ``Discrete`` and ``MultiDiscrete`` parts of a batch of observations, on the host."""

    def __init__(self, observation_space: spaces.Space) -> None:
        self._bounds = [
            (key, space, np.ravel(space.start), np.ravel(space.start) + np.array(get_category_counts(space)))
            for key, space in get_subspaces(observation_space).items()
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        ]

    def validate(self, observations: Inputs) -> None:
        for key, space, starts, stops in self._bounds:
            part = get_part(observations, key)
            values = np.asarray(part.numpy(force=True) if isinstance(part, th.Tensor) else part).reshape(-1, len(starts))
            is_valid = (values >= starts) & (values < stops)
            if not is_valid.all():
                row, column = np.argwhere(~is_valid)[0]
                name = "observation" if key is None else f"observation[{key!r}]"
                name += "".join(f"[{index}]" for index in np.unravel_index(column, space.shape or ()))
                raise ValueError(f"{name}={values[row, column]} is outside of its space, {space}.")


def is_numeric(space: spaces.Space) -> bool:
    """Return whether ``space`` contains numeric values, rather than categories or flags."""
    return isinstance(space, spaces.Box) and space.dtype != bool


def is_image(space: spaces.Space) -> bool:
    """Return whether ``space`` is an image or a board of any dtype: three or four axes, two of them at least 5 long."""
    shape = space.shape if isinstance(space, spaces.Box | spaces.MultiBinary) else ()
    return is_image_space(space) or (len(shape) in (3, 4) and sorted(shape[-3:])[1] >= 5)


def has_images(observation_space: spaces.Space, normalize_images: bool = True) -> bool:
    """Return whether SB3 treats any subspace as an image, which it transposes and divides by 255."""
    return any(
        is_image_space(space, normalized_image=not normalize_images) for space in get_subspaces(observation_space).values()
    )


def get_batch_size(observations: Inputs) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
