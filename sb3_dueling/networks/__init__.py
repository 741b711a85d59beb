"""The Q-network and its parts. Saved files name these classes by this module."""

from sb3_dueling.networks.boards import GridCNN
from sb3_dueling.networks.extractors import NatureConvolutions, is_flatten_only, is_grid_only
from sb3_dueling.networks.heads import DuelingHead, QuantileMean, center_advantages
from sb3_dueling.networks.images import DictExtractor, ImageScaler, ImpalaCNN, ResidualBlock, SmallCNN
from sb3_dueling.networks.lookup import Lookup
from sb3_dueling.networks.q_network import DuelingQNetwork
from sb3_dueling.networks.scaling import Standardizer

__all__ = [
    "DictExtractor",
    "DuelingHead",
    "DuelingQNetwork",
    "GridCNN",
    "ImageScaler",
    "ImpalaCNN",
    "Lookup",
    "NatureConvolutions",
    "QuantileMean",
    "ResidualBlock",
    "SmallCNN",
    "Standardizer",
    "center_advantages",
    "is_flatten_only",
    "is_grid_only",
]
