"""The extractor for boards: small grids in which each cell matters."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling import validation
from sb3_dueling.spaces import has_images

MAX_BOARD_SIDE = 20
MAX_CELL_VALUE = 16  # ``GridCNN`` does not scale integers
REFIT_FACTOR = 10.0


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Of three axes, two equal ones are the sides. Otherwise the shorter end is the channels."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    return first != middle and (middle == last or first <= last)


def get_board_sides(space: spaces.Space) -> tuple[int, ...]:
    shape = space.shape or ()
    return shape[1:] if has_channels_first(shape) else shape[:2]


def is_board(space: spaces.Space) -> bool:
    """Return whether ``space`` is a small grid, or planes of one, with small values."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) not in (2, 3):
        return False
    bounds = np.abs([space.low, space.high], dtype=float) if isinstance(space, spaces.Box) else 1
    return max(get_board_sides(space)) <= MAX_BOARD_SIDE and bool(np.max(bounds) <= MAX_CELL_VALUE)


class BoardScaler(nn.Module):
    """
    Moves the channel axis last. A channel that holds fractions is centered on its median, which keeps a sparse board sparse,
    and scaled to a maximum magnitude of 1. Integers are cell codes, and pass unchanged.
    """

    shift: th.Tensor
    scale: th.Tensor
    is_fitted: th.Tensor

    def __init__(self, shape: tuple[int, ...], channels_first: bool) -> None:
        super().__init__()
        self.has_channels_first = channels_first and len(shape) == 3
        self.shape = (*shape[1:], shape[0]) if self.has_channels_first else (*shape, 1)[:3]
        self.register_buffer("shift", th.zeros(self.shape[2]))
        self.register_buffer("scale", th.ones(self.shape[2]))
        self.register_buffer("is_fitted", th.zeros(self.shape[2]))

    def to_channels_last[Boards: (np.ndarray, th.Tensor)](self, boards: Boards) -> Boards:
        """Return a view of shape (batch, height, width, channels), of an array or a tensor."""
        return boards.swapaxes(1, 2).swapaxes(2, 3) if self.has_channels_first else boards.reshape(-1, *self.shape)

    def forward(self, boards: th.Tensor) -> th.Tensor:
        return (self.to_channels_last(boards) - self.shift) * self.scale

    @th.no_grad()
    def fit(self, boards: th.Tensor) -> None:
        cells = self.to_channels_last(boards).flatten(0, 2)
        has_fractions = (cells != cells.round()).any(0)
        if has_fractions.any():
            medians = cells.median(0).values
            spreads = (cells - medians).abs().amax(0)
            # A pretrained network has fitted channels with a scale of 1, which this never changes.
            has_grown = (spreads * self.scale > REFIT_FACTOR) & (self.scale > 1)
            needs_fit = has_fractions & (spreads > 0) & ((self.is_fitted == 0) | has_grown)
            self.shift.copy_(medians.where(needs_fit, self.shift))
            self.scale.copy_((1 / spreads).where(needs_fit, self.scale))
            self.is_fitted.masked_fill_(needs_fit, 1)


class GridCNN(BaseFeaturesExtractor):
    """
    One convolution for small boards, such as MinAtar's.

    Its features are each filter's maximum over the board, which learns a local pattern once for all positions,
    and the full feature maps of the first few filters, which encode position.

    :param observation_space: The board
    :param filters: Number of filters
    :param maps: Number of filters whose full feature map is output too
    :param channels_first: Whether three axes are (channels, height, width), not (height, width, channels).
        The policies pass the result of ``has_channels_first``.
    :param kernel_size: The side of each filter, an odd number
    :param line_features: Number of further features of each line, a row or a column. A layer that all rows share, and
        one that all columns share, compute them from each filter's sum over the line. If there are any, sums also replace
        the maxima over the board, as a game depends on how often a pattern occurs.
    """

    # The maps have far more features than the maxima, and would dominate them if unscaled.
    MAP_SCALE = 0.25
    SUM_WEIGHT_SCALE = 0.3  # of the initial filters, if their outputs are summed
    line_features = 0  # for instances that were pickled before this keyword existed

    def __init__(
        self,
        observation_space: spaces.Box,
        filters: int = 64,
        maps: int = 4,
        channels_first: bool = False,
        *,
        kernel_size: int = 3,
        line_features: int = 0,
    ) -> None:
        shape = observation_space.shape or ()
        if len(shape) not in (2, 3) or has_images(observation_space):
            raise ValueError(
                f"GridCNN needs a board with two or three axes, not `observation_space={observation_space}`. "
                '"CnnPolicy" takes any image.'
            )
        filters = validation.make_integer_check(1)("filters", filters)
        maps = validation.make_integer_check(0, filters)("maps", maps)
        kernel_size = validation.make_integer_check(1)("kernel_size", kernel_size)
        if kernel_size % 2 == 0:
            validation.raise_invalid_value("kernel_size", kernel_size, "an odd number")
        line_features = validation.make_integer_check(0)("line_features", line_features)
        scaler = BoardScaler(shape, validation.check_bool("channels_first", channels_first))
        height, width, n_channels = scaler.shape
        super().__init__(observation_space, filters + maps * height * width + line_features * (height + width))
        self.scaler = scaler
        self.filters = filters
        self.maps = maps
        self.line_features = line_features
        self.convolution = nn.Conv2d(n_channels, filters, kernel_size, padding=kernel_size // 2)
        # With PyTorch's default initialization, the bias summed over empty cells would dominate the few occupied ones.
        nn.init.kaiming_uniform_(self.convolution.weight)
        nn.init.zeros_(self.convolution.bias)  # type: ignore[arg-type]
        if line_features:
            # Zero padding equals an empty cell, so a filter needs a bias per line to detect the board's edge.
            self.line_bias = nn.Parameter(th.zeros(height + width, filters))
            self.row_layer = nn.Linear(filters, line_features)
            self.column_layer = nn.Linear(filters, line_features)
            self.convolution.weight.detach().mul_(self.SUM_WEIGHT_SCALE)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        outputs = self.convolution(self.scaler(observations).permute(0, 3, 1, 2))
        if self.line_features:
            return self._pool_lines(outputs)
        outputs = outputs.flatten(2)
        return th.cat([outputs.max(2).values, self.MAP_SCALE * outputs[:, : self.maps].flatten(1)], dim=1).relu()

    def _pool_lines(self, outputs: th.Tensor) -> th.Tensor:
        height = self.scaler.shape[0]
        outputs = (outputs + self.line_bias[:height].T[:, :, None] + self.line_bias[height:].T[:, None]).relu()
        row_features = self.row_layer(outputs.sum(3).transpose(1, 2)).relu()
        column_features = self.column_layer(outputs.sum(2).transpose(1, 2)).relu()
        parts = self.MAP_SCALE * outputs.sum((2, 3)), self.MAP_SCALE * outputs[:, : self.maps], row_features, column_features
        return th.cat([part.flatten(1) for part in parts], dim=1)

    @th.no_grad()
    def align_layers(self, layers: Sequence[nn.Linear], feature_start: int, n_actions: int) -> None:
        """
        If there is one action for each column, or else for each row, initialize a path from each line to its action, with
        equal weights for all lines. Through random weights, the lines' gradients would cancel in the shared filters.
        Every weight is still trained separately, so any other meaning of the actions is learned too.

        :param layers: The dense layers from the features to the outputs for the actions
        :param feature_start: The index of this extractor's first feature among the inputs of ``layers[0]``
        """
        height, width, _ = self.scaler.shape
        if not self.line_features or n_actions not in (height, width) or layers[-1].out_features % n_actions:
            return
        # Each hidden layer reserves at least one block of units, which no action's path uses, for global features.
        block_heights = [*(layer.out_features // (n_actions + 1) for layer in layers[:-1]), 1]
        if 0 in block_heights:
            return
        start = feature_start + self.features_dim - self.line_features * (width if n_actions == width else height + width)
        block_width = self.line_features
        for layer, block_height in zip(layers, block_heights, strict=True):
            gain, random_weight_factor = (0.25, 0.1) if layer is layers[-1] else (0.5, 0.3)
            block = th.randn(block_height, block_width) * gain / math.sqrt(block_width)
            weight = (layer.weight if layer is layers[-1] else layer.weight[: n_actions * block_height]).mul_(
                random_weight_factor
            )
            for index, rows in enumerate(weight.split(block_height)):
                action = index % n_actions  # a quantile head repeats the actions
                rows[:, start + action * block_width : start + (action + 1) * block_width] = block
            start = 0
            block_width = block_height
