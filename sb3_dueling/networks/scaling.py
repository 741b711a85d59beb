"""Scaling the inputs of the Q layers, so that their units do not matter."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dueling.networks.lookup import Lookup
from sb3_dueling.spaces import Key, get_feature_slices, get_part, is_numeric, join_parts, split_parts
from sb3_dueling.type_aliases import Observations

LINEAR_LIMIT = 5.0  # in spreads from the center. Values beyond it are compressed logarithmically.
NO_LIMIT = 1e30
MAX_RANGE = 10.0  # in spreads. A rare flag would otherwise be scaled by its tiny standard deviation.
# This fraction of a column's distinct values, plus this count, may be outliers.
OUTLIER_FRACTION = 0.04
OUTLIER_COUNT = 4
# A column is sparse if fewer inliers than this count, or than this fraction of a sample, differ from its most frequent one.
MAX_SPARSE_COUNT = 8
MAX_SPARSE_FRACTION = 0.02
SPARSE_TOLERANCE = 100.0  # the factor by which sampling noise may change the statistics of a sparse column
# A column is refitted when its spread changes by these factors. A good policy alone narrows it tenfold.
REFIT_GROWTH_FACTOR = 2.0
REFIT_SHRINK_FACTOR = 100.0
LEVEL_SHIFT_THRESHOLD = 20.0  # in spreads, both before and after the shift


class ColumnStatistics(NamedTuple):
    """Each field has one value per column."""

    centers: np.ndarray
    spreads: np.ndarray
    is_sparse: np.ndarray


class Standardizer(nn.Module):
    """
    Shifts and scales the columns of a flattened observation, and compresses their tails. It is strictly monotone.

    :param observation_space: Its ``Box`` parts are standardized; one-hot and binary parts pass unchanged
    :param widths: The number of features of each part that a CNN reads or that is looked up. They pass unchanged too.
    """

    origin: th.Tensor  # subtracted from the parts in ``float64_shapes`` before they are rounded to float32
    shift: th.Tensor
    scale: th.Tensor
    limit: th.Tensor
    tail_gain: th.Tensor  # 0 in the columns that an earlier format clipped
    is_fitted: th.Tensor

    def __init__(self, observation_space: spaces.Space, widths: Mapping[Key, int] | None = None) -> None:
        super().__init__()
        feature_slices = get_feature_slices(observation_space, widths)
        self.columns: dict[Key, slice] = {}
        self.float64_shapes: dict[Key, tuple[int, ...]] = {}
        for key, space, columns in feature_slices:
            if is_numeric(space) and key not in (widths or ()):
                self.columns[key] = columns
                if not np.can_cast(np.dtype(space.dtype), np.float32):
                    self.float64_shapes[key] = space.shape or ()
        n_features = feature_slices[-1].columns.stop
        self.register_buffer("origin", th.zeros(n_features))
        self.register_buffer("shift", th.zeros(n_features))
        self.register_buffer("scale", th.ones(n_features))
        self.register_buffer("limit", th.full((n_features,), NO_LIMIT))
        self.register_buffer("tail_gain", th.ones(n_features))
        self.register_buffer("is_fitted", th.zeros(n_features))  # flags, as floats so that state dicts can be averaged

    def subtract_origin[T: (np.ndarray, th.Tensor)](
        self, observations: T | dict[str, T], origins: dict[Key, np.ndarray] | None = None
    ) -> T | dict[str, T]:
        """Take and return a batch of observations: tensors, or arrays along with the result of ``get_origin_views``."""
        if not self.float64_shapes:
            return observations
        parts: dict[Key, T] = split_parts(observations)
        for key, shape in self.float64_shapes.items():
            part = parts[key]
            if isinstance(part, th.Tensor):
                parts[key] = part.double() - self.origin[self.columns[key]].view(shape).double()
            else:
                assert origins is not None
                parts[key] = part - origins[key]
        return join_parts(parts)

    def get_origin_views(self) -> dict[Key, np.ndarray]:
        """Return views, which reflect later refits. NumPy promotes the difference of a wider dtype and float32 to float64."""
        return {key: self.origin.numpy()[self.columns[key]].reshape(shape) for key, shape in self.float64_shapes.items()}

    def forward(self, features: th.Tensor) -> th.Tensor:
        standardized = (features - self.shift) * self.scale
        linear = standardized.clamp(-self.limit, self.limit)
        tail = (standardized - linear).clamp(-NO_LIMIT, NO_LIMIT)  # the product may have overflowed
        return linear + self.tail_gain * tail.sign() * tail.abs().log1p()

    def compute_statistics(self, observations: Observations, n_recent: int = 0) -> ColumnStatistics:
        """
        Return the statistics of each column. The center and the spread are NaN for the columns that pass unchanged.

        :param observations: A batch, oldest first
        :param n_recent: How many of its last rows are the latest observations, which reveal a level shift
        """
        centers = np.full(len(self.shift), np.nan)
        spreads = np.full(len(self.shift), np.nan)
        is_sparse = np.zeros(len(self.shift), bool)
        for key, columns in self.columns.items():
            part = np.asarray(get_part(observations, key), np.float64)
            samples = np.ascontiguousarray(part.reshape(len(part), -1).T)
            if n_recent:
                _drop_samples_before_level_shift(samples, n_recent)
            centers[columns], spreads[columns], is_sparse[columns] = _compute_statistics(samples)
        return ColumnStatistics(centers, spreads, is_sparse)

    @th.no_grad()
    def refit(self, statistics: ColumnStatistics, layers: list[nn.Linear]) -> None:
        """Refit the columns whose statistics have drifted, and adjust ``layers`` so that their outputs are preserved."""
        centers, spreads, is_sparse = statistics
        buffers = {name: buffer.numpy(force=True).astype(float) for name, buffer in self.named_buffers()}
        origin = buffers["origin"]
        shift = buffers["shift"]
        scale = buffers["scale"]
        limit = buffers["limit"]
        is_fitted = buffers["is_fitted"] > 0
        center = origin + shift
        ratios = spreads * scale
        drifts = abs(centers - center) * scale
        # Near the threshold of sparsity, the center would alternate between the frequent value and the rare ones.
        is_within_noise = (drifts > REFIT_GROWTH_FACTOR) & (drifts < SPARSE_TOLERANCE) & (ratios > 1 / SPARSE_TOLERANCE)
        is_varying = (spreads > 0) & ~(is_sparse & is_fitted & is_within_noise)
        is_new = ~is_fitted & (is_varying | (drifts > 0) | ((limit > NO_LIMIT / 2) & ~np.isnan(centers)))
        needs_scale = is_varying & (is_new | (ratios > REFIT_GROWTH_FACTOR) | (ratios < 1 / REFIT_SHRINK_FACTOR))
        needs_refit = is_new | needs_scale | (is_varying & (drifts > REFIT_GROWTH_FACTOR))
        if not needs_refit.any():
            return
        for columns in (self.columns[key] for key in self.float64_shapes):
            origin[columns] = np.where(needs_refit, centers, origin)[columns].astype(np.float32)
        shift = np.where(needs_refit, centers - origin, shift).astype(np.float32)
        new_scale = scale.copy()
        new_scale[needs_scale] = 1 / spreads[needs_scale]
        if is_fitted.any():
            # Preserve the function where the old and the new range overlap. Elsewhere the weights are not rescaled.
            offsets = (center - (origin + shift)) * new_scale
            ranges_overlap = abs(offsets) < np.maximum(limit, MAX_RANGE)
            is_preserved = needs_refit & is_fitted & ranges_overlap & (np.maximum(ratios, drifts) < limit)
            factors = np.where(is_preserved, scale / new_scale, 1.0)
            offsets = np.where(is_preserved | (abs(offsets) < MAX_RANGE), offsets, 0.0)
            for layer in layers:
                weight_columns = layer.starts if isinstance(layer, Lookup) else slice(None)
                layer.weight[:, weight_columns] *= th.from_numpy(factors).to(layer.weight)
                layer.bias.sub_(layer.weight[:, weight_columns] @ th.from_numpy(offsets).to(layer.weight))
        # A pretrained network has fitted columns without a limit, and a limit would change its function.
        limit = np.where(is_new, LINEAR_LIMIT, limit)
        self.origin.copy_(th.from_numpy(origin))
        self.shift.copy_(th.from_numpy(shift))
        self.scale.copy_(th.from_numpy(new_scale))
        self.limit.copy_(th.from_numpy(limit))
        self.tail_gain.copy_(th.from_numpy(np.where(needs_refit, 1.0, buffers["tail_gain"])))
        self.is_fitted.copy_(th.from_numpy(is_fitted | is_varying))


def _compute_statistics(samples: np.ndarray) -> ColumnStatistics:
    """
    Return the winsorized mean and standard deviation of each row. The center of a sparse row is its winsorized median.
    The bounds are ranked among the distinct values, so a code such as -9999 is one outlier however frequent it is.
    """
    samples = np.sort(samples).astype(np.float64, copy=False)
    rows = np.arange(len(samples))
    is_distinct = np.diff(samples, prepend=-np.inf) > 0
    ranks = is_distinct.cumsum(1)
    n_distinct = ranks[:, -1]
    medians = samples[rows, (ranks >= (n_distinct[:, None] + 1) // 2).argmax(1)][:, None]
    distances = abs(samples - medians)
    n_inliers = np.maximum(n_distinct - OUTLIER_COUNT - (OUTLIER_FRACTION * n_distinct).astype(int), np.minimum(n_distinct, 2))
    radii = 2 * np.sort(np.where(is_distinct, distances, np.inf))[rows, n_inliers - 1][:, None]
    is_inlier = distances <= radii
    is_varying = samples != samples[rows, is_inlier.argmax(1) + is_inlier.sum(1) // 2][:, None]
    is_sparse = (is_inlier & is_varying).sum(1) < max(MAX_SPARSE_COUNT, MAX_SPARSE_FRACTION * samples.shape[1])
    radii[is_sparse] = _widen_radii(radii[is_sparse], distances[is_sparse])
    deviations = (samples - medians).clip(-radii, radii)
    ranges = deviations[:, -1] - deviations[:, 0]
    spreads = np.maximum(deviations.std(1), ranges / MAX_RANGE)
    centers = medians[:, 0] + np.where(is_sparse, deviations[:, samples.shape[1] // 2], deviations.mean(1))
    return ColumnStatistics(centers, np.where(ranges > 1e-30, spreads, 0.0), is_sparse)  # 1 / spread must be a float32


def _widen_radii(radii: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """A sparse row's radius may be small by chance. Only values far beyond the nearest three samples stay outliers."""
    third_distances = np.sort(distances)[:, :3][:, -1:]
    is_inlier = distances <= SPARSE_TOLERANCE * np.maximum(radii / 2, third_distances)
    return 2 * (distances * is_inlier).max(1, keepdims=True)


def _drop_samples_before_level_shift(samples: np.ndarray, n_recent: int) -> None:
    """Where a row has jumped to the level of its last ``n_recent`` samples, overwrite it with the samples since then."""
    centers, spreads, _ = _compute_statistics(samples[:, -n_recent:])
    distances = abs(samples - centers[:, None])
    starts = (distances <= LEVEL_SHIFT_THRESHOLD * spreads[:, None]).argmax(1)
    # A row that drifts enters the range gradually.
    has_level_shift = (starts > 0) & (spreads > 0) & (distances[np.arange(len(samples)), starts] <= LINEAR_LIMIT * spreads)
    for row in np.flatnonzero(has_level_shift):
        # When a row becomes constant, its recent spread is tiny too, but its level is within the earlier spread.
        earlier = _compute_statistics(samples[row, None, : starts[row]][:, -n_recent:])
        if abs(centers[row] - earlier.centers[0]) > LEVEL_SHIFT_THRESHOLD * earlier.spreads[0]:
            samples[row] = np.resize(samples[row, starts[row] :], samples.shape[1])
