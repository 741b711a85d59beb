"""Extractors for images of any size, layout, type and range."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional

from sb3_dueling import validation
from sb3_dueling.networks.boards import GridCNN, has_channels_first, is_board
from sb3_dueling.networks.scaling import MAX_RANGE, REFIT_SHRINK_FACTOR
from sb3_dueling.spaces import Key, get_feature_slices, is_image


def to_preferred_layout(images: th.Tensor) -> th.Tensor:
    """Channels last saves reordering in oneDNN on a CPU, and in cuDNN's bfloat16 convolutions."""
    if (images.is_cpu or th.is_autocast_enabled(images.device.type)) and not th.compiler.is_compiling():
        return images.contiguous(memory_format=th.channels_last)
    return images


class ImageScaler(nn.Module):
    """
    Moves the channel axis first, average-pools until no side exceeds ``max_side``, subtracts the mean image, and scales each
    channel. A channel is fitted to the first batch in which it varies, and refitted only if its spread
    changes by ``REFIT_SHRINK_FACTOR``.
    """

    shift: th.Tensor
    scale: th.Tensor
    is_fitted: th.Tensor

    def __init__(self, space: spaces.Space, max_side: int | None) -> None:
        super().__init__()
        max_side = validation.make_optional_check(validation.make_integer_check(1))("max_side", max_side)
        if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 2 <= len(space.shape) <= 4:
            raise ValueError(
                f"`observation_space={space}` is not an image or a board, which has two to four axes. "
                'For other observations, use "MlpPolicy".'
            )
        self.image_shape = space.shape
        channels, *sides = self.to_channels_first(np.empty((1, *space.shape), np.uint8)).shape[1:]
        self.block = tuple(math.ceil(side / (max_side or side)) for side in sides)
        self.padding = (0, -sides[1] % self.block[1], 0, -sides[0] % self.block[0])
        self.shape = (channels, *(math.ceil(side / block) for side, block in zip(sides, self.block, strict=True)))
        self.register_buffer("shift", th.zeros(self.shape))
        self.register_buffer("scale", th.ones(channels, 1, 1))
        self.register_buffer("is_fitted", th.zeros(channels, 1, 1))

    def to_channels_first[T: (np.ndarray, th.Tensor)](self, images: T) -> T:
        """Return a view or a copy of shape (batch, channels, height, width). Stacked frames count as channels."""
        if len(self.image_shape) == 2:
            return images[:, None]
        if self.image_shape[-2] != self.image_shape[-1] and not has_channels_first(self.image_shape[-3:]):
            images = images.swapaxes(-1, -2).swapaxes(-2, -3)
        return images.reshape(-1, math.prod(images.shape[1:-2]), *images.shape[-2:])

    def _downsample(self, images: th.Tensor) -> th.Tensor:
        images = self.to_channels_first(images)
        return images if self.block == (1, 1) else functional.avg_pool2d(functional.pad(images, self.padding), self.block)

    def forward(self, images: th.Tensor) -> th.Tensor:
        return to_preferred_layout((self._downsample(images) - self.shift) * self.scale)

    @th.no_grad()
    def fit(self, images: th.Tensor) -> None:
        images = self._downsample(images)
        distances = (images - images[len(images) // 2]).flatten(1).abs().amax(1)
        if typical_distance := distances.quantile(0.9):  # exclude images with an outlier pixel
            images = images[distances <= MAX_RANGE * typical_distance]
        mean = images.mean(0)
        deviations = (images - mean).transpose(0, 1).flatten(1)
        # A small object would otherwise be scaled by the tiny deviation of the background.
        spreads = th.maximum(deviations.std(1), deviations.abs().amax(1) / MAX_RANGE)[:, None, None]
        is_varying = (images != images[0]).any((0, 2, 3))[:, None, None]
        ratios = spreads * self.scale
        is_fitted = self.is_fitted > 0
        is_pretrained = is_fitted.all() & (self.scale == 1).all() & ~self.shift.any()
        has_drifted = ((ratios > REFIT_SHRINK_FACTOR) | (ratios < 1 / REFIT_SHRINK_FACTOR)) & ~is_pretrained
        needs_fit = is_varying & (~is_fitted | has_drifted)
        if needs_fit.any():
            # A channel that has not varied yet uses the smallest scale of the others.
            scale = th.where(needs_fit, 1 / spreads, self.scale)
            self.scale.copy_(th.where(needs_fit | is_fitted, scale, scale[needs_fit | is_fitted].min()))
            self.shift.copy_(th.where(needs_fit | ~is_fitted, mean, self.shift))
            self.is_fitted.copy_(needs_fit | is_fitted)


class SmallCNN(BaseFeaturesExtractor):
    """
    Two convolutions with group normalization, which are small enough to train on a CPU.

    :param observation_space: An image or a board: (height, width), with channels before or after, and frames before that
    :param features_dim: Size of an optional final dense layer
    :param normalized_image: Accepted as in ``NatureCNN``. Any range of values works.
    :param filters: Number of filters of each convolution
    :param max_side: Larger images are average-pooled to at most this many pixels a side. The policies pass None.
    :param halved_from: A convolution halves an image of at least this many pixels a side.
        A smaller one is treated as a board, and keeps its resolution.
    :param first_stride: The stride of the first convolution, if it is strided. Its kernel is twice as wide.
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        features_dim: int | None = None,
        normalized_image: bool = False,
        filters: tuple[int, ...] = (16, 32),
        max_side: int | None = 48,
        halved_from: int = 16,
        first_stride: int = 2,
    ) -> None:
        scaler = ImageScaler(observation_space, max_side)
        channels, *sides = scaler.shape
        layers: list[nn.Module] = []
        halved_from = validation.make_integer_check(4)("halved_from", halved_from)
        first_stride = validation.make_integer_check(2, max(min(sides) // 2, 2))("first_stride", first_stride)
        for n_filters in validation.check_layer_sizes("filters", filters):
            if min(sides) >= halved_from:
                stride = 2 if layers else first_stride
                # So that the convolution reads the last pixels too.
                padding = (math.ceil(-sides[0] % stride / 2), math.ceil(-sides[1] % stride / 2))
                layers.append(nn.Conv2d(channels, n_filters, 2 * stride, stride, padding=padding))
                sides = [(side + 2 * width) // stride - 1 for side, width in zip(sides, padding, strict=True)]
            else:
                layers.append(nn.Conv2d(channels, n_filters, 3, padding=1))
            layers += [nn.GroupNorm(1, n_filters), nn.ReLU()]
            channels = n_filters
        n_outputs = channels * math.prod(sides)
        super().__init__(observation_space, features_dim or n_outputs)
        self.scaler = scaler
        self.cnn = nn.Sequential(*layers)
        dense_layers = [nn.Linear(n_outputs, features_dim), nn.LayerNorm(features_dim), nn.ReLU()] if features_dim else []
        self.linear = nn.Sequential(*dense_layers)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(self.scaler(observations)).permute(0, 2, 3, 1).flatten(1))


def select_first_stride(space: spaces.Space, max_side: int | None) -> int:
    """Return a stride that leaves maps of at most about 24 x 24. The convolution still reads every pixel."""
    _, *sides = ImageScaler(space, max_side).shape
    return max(min(2 * math.ceil(math.sqrt(math.prod(sides)) / 48), min(sides) // 2), 2)


def select_patch_size(space: spaces.Space, max_side: int | None) -> int:
    """Return a patch size that leaves an image of at most about 96 x 96."""
    _, *sides = ImageScaler(space, max_side).shape
    return min(math.ceil(math.sqrt(math.prod(sides)) / 96), *sides)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, group_norm: bool = True) -> None:
        super().__init__()
        first_convolution = nn.Conv2d(channels, channels, 3, padding=1)
        second_convolution = nn.Conv2d(channels, channels, 3, padding=1)
        norm = nn.GroupNorm(1, channels) if group_norm else nn.Identity()
        self.layers = nn.Sequential(norm, nn.ReLU(), first_convolution, nn.ReLU(), second_convolution)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs + self.layers(inputs)


class ImpalaCNN(BaseFeaturesExtractor):
    """
    The residual network of Espeholt et al. (2018). It is intended for a GPU. See ``SmallCNN`` for the other arguments.

    :param filters: Number of filters of each stage: a convolution, pooling to half the size, and two residual blocks
    :param patch_size: Rearrange each square of this many pixels a side into channels first. No pixel is lost, and the
        stages run on smaller maps.
    :param group_norm: Whether each residual block begins with a ``GroupNorm``
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        filters: tuple[int, ...] = (16, 32, 32),
        max_side: int | None = 96,
        patch_size: int = 1,
        group_norm: bool = True,
    ) -> None:
        scaler = ImageScaler(observation_space, max_side)
        channels, *sides = scaler.shape
        patch_size = validation.make_integer_check(1, min(sides))("patch_size", patch_size)
        group_norm = validation.check_bool("group_norm", group_norm)
        channels *= patch_size**2
        sides = [math.ceil(side / patch_size) for side in sides]
        layers: list[nn.Module] = []
        for n_filters in validation.check_layer_sizes("filters", filters):
            layers += [nn.Conv2d(channels, n_filters, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [ResidualBlock(n_filters, group_norm), ResidualBlock(n_filters, group_norm)]
            channels = n_filters
            sides = [math.ceil(side / 2) for side in sides]
        super().__init__(observation_space, channels * math.prod(sides))
        self.patch_size = patch_size
        self.scaler = scaler
        self.cnn = nn.Sequential(*layers, nn.ReLU(), nn.Flatten())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        images = self.scaler(observations)
        if self.patch_size > 1:
            height, width = images.shape[-2:]
            if height % self.patch_size or width % self.patch_size:
                images = functional.pad(images, (0, -width % self.patch_size, 0, -height % self.patch_size))
            images = to_preferred_layout(functional.pixel_unshuffle(images, self.patch_size))
        return self.cnn(images)


class DictExtractor(BaseFeaturesExtractor):
    """
    SB3's ``CombinedExtractor``, with a ``SmallCNN`` for each image. Other subspaces are flattened.

    :param cnn_output_dim: Number of features of each image
    :param normalized_image: Accepted as in ``CombinedExtractor``. Any range of values works.
    :param max_side: As in ``SmallCNN``
    :param grid_cnn: Whether each board gets a ``GridCNN`` instead. The policies pass True.
    :param grid_kwargs: The arguments of each ``GridCNN``
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 128,
        normalized_image: bool = False,
        max_side: int | None = 48,
        grid_cnn: bool = False,
        *,
        grid_kwargs: dict[str, int] | None = None,
    ) -> None:
        def make_extractor(space: Any) -> nn.Module:
            if not is_image(space):
                return nn.Flatten()
            if grid_cnn and is_board(space):
                return GridCNN(space, channels_first=has_channels_first(space.shape), **grid_kwargs or {})
            return SmallCNN(space, cnn_output_dim, max_side=max_side, first_stride=select_first_stride(space, max_side))

        grid_cnn = validation.check_bool("grid_cnn", grid_cnn)
        extractors = {key: make_extractor(space) for key, space in observation_space.items()}
        image_widths: dict[Key, int] = {
            key: module.features_dim for key, module in extractors.items() if isinstance(module, BaseFeaturesExtractor)
        }
        super().__init__(observation_space, get_feature_slices(observation_space, image_widths)[-1].columns.stop)
        self.image_widths = image_widths
        self.extractors = nn.ModuleDict(extractors)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat([extractor(observations[key]) for key, extractor in self.extractors.items()], dim=1)
