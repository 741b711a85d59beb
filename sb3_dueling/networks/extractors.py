"""The Nature network's extractor, and the predicates that classify any extractor."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_dueling.networks.boards import GridCNN as GridCNN  # saved files name it by this module
from sb3_dueling.networks.images import DictExtractor, to_preferred_layout
from sb3_dueling.spaces import has_images


class NatureConvolutions(NatureCNN):
    """
    ``NatureCNN`` without its dense layer, so that the two streams can split right after the convolutions.

    :param observation_space: An image space, channels first
    :param features_dim: Size of an optional shared dense layer, as in ``NatureCNN``
    :param normalized_image: Whether the image is already scaled, and so need not be ``uint8`` in [0, 255]
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int | None = None, normalized_image: bool = False) -> None:
        shape = observation_space.shape or ()
        if not (has_images(observation_space, not normalized_image) and len(shape) == 3 and min(shape[1:]) >= 36):
            raise ValueError(
                f"The Nature network needs uint8 images in [0, 255] with three axes and at least 36 pixels a side, "
                f"not `observation_space={observation_space}`. For scaled images pass `normalize_images=False`. "
                '"CnnPolicy" takes any image.'
            )
        super().__init__(observation_space, features_dim or 1, normalized_image)
        if features_dim is None:
            self._features_dim = self.linear[0].in_features  # type: ignore[assignment]
            self.linear = nn.Sequential()

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(to_preferred_layout(observations))


def is_flatten_only(extractor: nn.Module) -> bool:
    flatten_types = FlattenExtractor, CombinedExtractor, DictExtractor, nn.ModuleDict, nn.Flatten
    return all(type(module) in flatten_types for module in extractor.modules())


def is_grid_only(extractor: nn.Module) -> bool:
    """Whether ``extractor`` is a ``GridCNN``, or a ``DictExtractor`` of at least one ``GridCNN`` and any ``Flatten``."""
    modules = extractor.extractors.values() if type(extractor) is DictExtractor else [extractor]
    return {type(module) for module in modules} - {nn.Flatten} == {GridCNN}
