"""The modules that the fast paths support. They are matched by exact type, since a subclass may override forward()."""

from collections.abc import Collection

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_dueling.learners.base import UnsupportedPolicyError, check_unmodified
from sb3_dueling.networks import (
    BoardScaler,
    DictExtractor,
    DuelingHead,
    DuelingQNetwork,
    GridCNN,
    ImageScaler,
    ImpalaCNN,
    Lookup,
    NatureConvolutions,
    QuantileMean,
    ResidualBlock,
    SmallCNN,
    Standardizer,
)
from sb3_dueling.policies import DuelingDQNPolicy

# The modules of an MLP that the Numba backend runs completely.
NUMBA_MLP_MODULES: set[type] = {
    *(DuelingQNetwork, DuelingHead, Lookup, QuantileMean, Standardizer, FlattenExtractor, CombinedExtractor, DictExtractor),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.LayerNorm, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.ELU, nn.SiLU),
}
# The extractors of images that have Numba kernels.
CONVOLUTION_EXTRACTORS = (SmallCNN, NatureCNN, NatureConvolutions)
# A CUDA graph replays kernels and runs no Python. So a module belongs here only if its forward() always launches the same
# kernels, draws no random numbers, transfers nothing to the host, and updates all its state in place.
CAPTURABLE_MODULES: set[type] = {
    *NUMBA_MLP_MODULES,
    *(NatureCNN, NatureConvolutions, GridCNN, SmallCNN, ImpalaCNN, ImageScaler, ResidualBlock),
    *(BoardScaler, nn.Conv2d, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d, nn.ModuleList, nn.Identity),
    *(nn.GELU, nn.Mish, nn.Sigmoid, nn.Softplus),
}


def check_module_types(policy: DuelingDQNPolicy, module_types: Collection[type]) -> None:
    """Raises ``UnsupportedPolicyError`` unless both networks are free of hooks, and consist of ``module_types`` only."""
    for network in (policy.q_net, policy.q_net_target):
        check_unmodified(network)
        for module in network.modules():
            if type(module) not in module_types:
                raise UnsupportedPolicyError(
                    f"{type(module).__name__} is not known to be safe to replay without its Python code"
                )
