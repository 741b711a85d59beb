"""Feature extractors of the Numba backend: flattening, or a call to the PyTorch extractor."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_dueling.batch import to_device
from sb3_dueling.jit import kernel, subroutine
from sb3_dueling.learners.base import UnsupportedPolicyError
from sb3_dueling.learners.numba.memory import GradientBuffer
from sb3_dueling.learners.numba.vec_normalize import NO_NORMALIZATION, Normalization, normalize_value
from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.spaces import get_category_counts, get_feature_slices, has_images
from sb3_dueling.type_aliases import Observations

CPU = th.device("cpu")


class Extractor[ObservationsT: Observations](ABC):
    """Fills the first ``n_rows`` of a (rows, batch) workspace, of which the first ``n_features`` are the features."""

    n_rows: int
    n_features: int

    @abstractmethod
    def forward(self, observations: ObservationsT, workspace: np.ndarray, training: bool = False) -> None: ...

    def backward(self, workspace: np.ndarray, gradients: np.ndarray) -> list[th.Tensor]:
        """Fill the parameters' gradients after a forward pass with ``training=True``. Return the unused parameters."""
        return []


def check_layer(layer: nn.Module, expected: nn.Module) -> None:
    """Raise ``UnsupportedPolicyError`` unless ``layer`` has the type and the options of ``expected``."""
    if type(layer) is not type(expected) or repr(layer) != repr(expected):
        raise UnsupportedPolicyError(f"there is no Numba kernel for {layer}")


class FeaturePart(NamedTuple):
    """How a part of the observation becomes features."""

    first_row: int  # in the workspace
    category_counts: np.ndarray  # empty unless the part is one-hot encoded
    origin: np.ndarray  # subtracted from each value before it is rounded to float32


class FlatExtractor(Extractor[Observations]):
    """SB3's preprocessing and flattening. It leaves the rows of the parts in ``image_widths`` to a subclass."""

    def __init__(self, network: DuelingQNetwork, image_widths: dict | None = None) -> None:
        feature_slices = get_feature_slices(network.input_space, image_widths)
        self.n_rows = self.n_features = feature_slices[-1][2].stop
        origins = network.scaler.get_origin_views() if network.scaler else {}
        self.parts: dict[str | None, FeaturePart] = {}
        self.feature_rows = {key: rows for key, _, rows in feature_slices}
        self.pixel_rows: list[slice] = []  # of the images, which are divided by 255
        self._steps: list[tuple[str | None, slice, FeaturePart | None]] = []
        for key, space, rows in feature_slices:
            if key not in (image_widths or ()):
                counts = np.array(get_category_counts(space), np.int64)
                origin = origins[key].reshape(-1) if key in origins else np.zeros(rows.stop - rows.start, np.float32)
                self.parts[key] = FeaturePart(rows.start, counts, origin)
                self._steps.append((key, rows, self.parts[key] if len(counts) or key in origins else None))
                if network.normalize_images and has_images(space):
                    self.pixel_rows.append(rows)

    def forward(self, observations: Observations, workspace: np.ndarray, training: bool = False) -> None:
        for key, rows, part in self._steps:
            # get_part(), without the call.
            values: np.ndarray = observations if key is None else observations[key]  # type: ignore[assignment]
            if values.ndim != 2:
                values = values.reshape(len(values), -1)
            if part is None:
                workspace[rows] = values.T
            elif len(part.category_counts):
                _encode_one_hot(part, values.astype(np.int64), workspace)
            else:
                workspace[rows] = (values - part.origin).T
        for rows in self.pixel_rows:
            workspace[rows] /= 255


@subroutine
def gather_features(
    part: FeaturePart, values: np.ndarray, indices: np.ndarray, normalization: Normalization, workspace: np.ndarray
) -> None:
    """Write the features of the rows of ``values`` at ``indices``."""
    if values.shape[1] != (len(part.category_counts) or len(part.origin)):
        raise ValueError("The size of an observation differs from that of the observation space.")
    first_row = part.first_row
    for column in range(values.shape[1]):
        row = first_row + column
        if not len(part.category_counts) and len(normalization.feature_stds) and normalization.feature_stds[row]:
            statistics = normalization.feature_means[row], normalization.feature_stds[row], normalization.clip_obs
            for item in range(len(indices)):
                workspace[row, item] = (
                    normalize_value(np.float64(values[indices[item], column]), *statistics) - part.origin[column]
                )
        elif not len(part.category_counts):
            for item in range(len(indices)):
                workspace[row, item] = values[indices[item], column] - part.origin[column]
        else:
            count = part.category_counts[column]
            workspace[first_row : first_row + count].fill(0)
            for item in range(len(indices)):
                category = np.int64(values[indices[item], column])
                if not 0 <= category < count:
                    raise CategoryError(category, count)
                workspace[first_row + category, item] = 1
            first_row += count


class CategoryError(ValueError):
    """Kernels cannot format a message, so it takes the category and the number of categories."""

    def __str__(self) -> str:
        return "An observation holds the category {}, which is outside of its space of {} categories.".format(*self.args)


@kernel
def _encode_one_hot(part: FeaturePart, categories: np.ndarray, workspace: np.ndarray) -> None:
    if len(categories) != workspace.shape[1]:
        raise ValueError("The parts of a batch of observations have different lengths.")
    indices = np.empty(len(categories), np.int64)
    for item in range(len(indices)):
        indices[item] = item
    gather_features(part, categories, indices, NO_NORMALIZATION, workspace)


class TorchExtractor(Extractor[Observations]):
    """Runs an extractor without Numba kernels in PyTorch, and passes its features to the Numba layers."""

    def __init__(self, network: DuelingQNetwork, gradients: GradientBuffer) -> None:
        self._preprocess = network.make_preprocessor()
        self._module = network.features_extractor
        self._parameters: list[th.Tensor] = list(self._module.parameters())
        self._gradients = [gradients.claim(parameter) for parameter in self._parameters]
        self.n_rows = self.n_features = len(network.lookups[0].starts) if network.lookups else int(network.features_dim)

    def forward(self, observations: Observations, workspace: np.ndarray, training: bool = False) -> None:
        if training:
            self._module.train()
            try:
                features = self._training_features = self._extract_features(observations)
            finally:
                self._module.eval()
        else:
            with th.no_grad():
                features = self._extract_features(observations)
        if features.shape != (workspace.shape[1], self.n_features):
            raise ValueError(f"features.shape={tuple(features.shape)}, but the network expects (batch, {self.n_features}).")
        workspace[: self.n_features] = features.numpy(force=True).T

    def _extract_features(self, observations: Observations) -> th.Tensor:
        return self._module(self._preprocess(to_device(observations, CPU)))

    def backward(self, workspace: np.ndarray, gradients: np.ndarray) -> list[th.Tensor]:
        if not self._training_features.requires_grad:
            return self._parameters
        feature_gradient = th.from_numpy(gradients[: self.n_features].T)
        computed_gradients = th.autograd.grad(self._training_features, self._parameters, feature_gradient, allow_unused=True)
        for gradient, value in zip(self._gradients, computed_gradients, strict=True):
            if value is not None:
                gradient.copy_(value)
        return [parameter for parameter, value in zip(self._parameters, computed_gradients, strict=True) if value is None]
