"""Embedding lookup for large discrete observations, whose one-hot encodings would dominate the network's cost."""

from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from sb3_dueling.spaces import Key, get_category_counts, get_feature_slices, get_subspaces

MAX_ONE_HOT_CATEGORIES = 1000  # larger spaces use a lookup
MAX_LOOKUP_CATEGORIES = 2**24  # a category index must be exact as a float32 feature


def uses_lookup(space: spaces.Space) -> bool:
    return MAX_ONE_HOT_CATEGORIES < max(get_category_counts(space), default=0) <= MAX_LOOKUP_CATEGORIES


def make_lookup_input_space(space: spaces.Space) -> spaces.Space:
    """Replace each subspace that uses a lookup by a ``Box``, so that preprocessing does not one-hot encode it."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, make_lookup_input_space(subspace)) for key, subspace in space.items()])
    return spaces.Box(0, np.inf, (len(get_category_counts(space)),)) if uses_lookup(space) else space


class Lookup(nn.Linear):
    """
    A linear layer over one-hot encodings that takes category indices, alongside its numeric inputs.

    :param layer: The layer whose weights it shares. They keep their shape, so saved state dicts stay compatible.
    :param space: The observation space
    :param image_widths: The number of features of each subspace that a CNN reads
    """

    starts: th.Tensor  # each input's first column of the weights
    sizes: th.Tensor  # each input's number of categories, or 0 if it is numeric
    numeric_indices: th.Tensor  # the indices of the numeric inputs
    categorical_indices: th.Tensor  # the indices of the categorical inputs

    def __init__(self, layer: nn.Linear, space: spaces.Space, image_widths: Mapping[Key, int] | None) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")  # "meta" consumes no random numbers
        self.weight = layer.weight
        self.bias = layer.bias
        self._make_column_major()
        self.keys = [key for key, subspace in get_subspaces(space).items() if uses_lookup(subspace)]
        counts = [
            get_category_counts(subspace) if key in self.keys else [0] * (columns.stop - columns.start)
            for key, subspace, columns in get_feature_slices(space, image_widths)
        ]
        sizes = th.tensor([size for subspace_counts in counts for size in subspace_counts])
        widths = sizes.clamp(min=1)
        self.register_buffer("starts", widths.cumsum(0) - widths, persistent=False)
        self.register_buffer("sizes", sizes, persistent=False)
        self.register_buffer("numeric_indices", (sizes == 0).nonzero().flatten(), persistent=False)
        self.register_buffer("categorical_indices", sizes.nonzero().flatten(), persistent=False)

    def _make_column_major(self) -> None:
        """Make each weight column contiguous, or reading it would cause a cache miss for every unit."""
        self.weight.data = self.weight.data.T.contiguous().T

    def get_input_layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the weight columns of the numeric inputs, and each categorical input's first column and category count."""
        return (
            self.starts[self.numeric_indices].numpy(),
            self.starts[self.categorical_indices].numpy(),
            self.sizes[self.categorical_indices].numpy(),
        )

    def forward(self, features: th.Tensor) -> th.Tensor:
        category_indices = features[:, self.categorical_indices].long()
        is_in_range = (category_indices >= 0) & (category_indices < self.sizes[self.categorical_indices])
        # An out-of-range index must raise an error instead of reading another subspace's column.
        columns = th.where(is_in_range, category_indices + self.starts[self.categorical_indices], self.in_features)
        outputs = functional.embedding(columns, self.weight.T).sum(1) + self.bias
        if len(self.numeric_indices):
            outputs = outputs + features[:, self.numeric_indices] @ functional.embedding(
                self.starts[self.numeric_indices], self.weight.T
            )
        return outputs
