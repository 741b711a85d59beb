"""The default architecture for each policy and observation space."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_dueling.actions import MAX_FLAT_ACTIONS
from sb3_dueling.networks.boards import GridCNN, get_board_sides, has_channels_first, is_board
from sb3_dueling.networks.extractors import NatureConvolutions
from sb3_dueling.networks.images import DictExtractor, ImpalaCNN, SmallCNN, select_first_stride, select_patch_size
from sb3_dueling.spaces import get_feature_slices, get_subspaces, has_images, is_image, is_numeric

ARCHITECTURE = (
    *("features_extractor_class", "features_extractor_kwargs", "net_arch", "activation_fn", "dueling", "stream_arch"),
    *("layer_norm", "standardize_inputs", "gap_gain", "noise_decay", "n_quantiles", "max_flat_actions"),
)
_BUILTIN_EXTRACTORS = (SmallCNN, ImpalaCNN, NatureConvolutions, GridCNN, DictExtractor)
_GRID_KEYWORDS = {"maps", "channels_first", "kernel_size", "line_features"}
# Keyword arguments of a policy or an extractor. Their types differ by name, and the recipient validates them.
type Keywords = dict[str, Any]


def select_default_extractor(
    policy_class: type, space: spaces.Space, extractor_kwargs: Mapping[str, object] | None
) -> type | None:
    """A board gets a ``GridCNN``, unless ``extractor_kwargs`` configure the policy's ``SmallCNN``."""
    extractor = getattr(policy_class, "default_extractor_class", None)
    configures_small_cnn = extractor_kwargs and _GRID_KEYWORDS.isdisjoint(extractor_kwargs)
    return GridCNN if extractor is SmallCNN and is_board(space) and not configures_small_cnn else extractor


def _select_extractor_kwargs(extractor: type, space: spaces.Space, max_side: int | None) -> Keywords:
    """The extractors' own defaults stay as they are, since saved files without these keywords rely on them."""
    if extractor not in _BUILTIN_EXTRACTORS:
        return {}
    _, *parameters = inspect.signature(extractor).parameters.values()
    kwargs = {parameter.name: parameter.default for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY}
    if extractor is SmallCNN:
        kwargs.update(max_side=None, first_stride=select_first_stride(space, max_side))
    elif extractor is ImpalaCNN:
        kwargs.update(max_side=None, patch_size=select_patch_size(space, max_side))
    elif extractor is DictExtractor:
        kwargs.update(max_side=None, grid_cnn=True)
    elif extractor is GridCNN:
        kwargs.update(channels_first=has_channels_first(space.shape or ()))
    return kwargs


def get_default_architecture(
    policy_class: type, space: spaces.Space, normalize_images: bool, passed_kwargs: Keywords
) -> Keywords:
    """Return the default of each architecture keyword. A model saves the result, so it loads even if the defaults change."""
    passed_extractor_kwargs = passed_kwargs.get("features_extractor_kwargs", {})
    default_extractor = select_default_extractor(policy_class, space, passed_extractor_kwargs)
    extractor = cast(type, passed_kwargs.get("features_extractor_class", default_extractor))
    uses_images = has_images(space, normalize_images and not passed_extractor_kwargs.get("normalized_image"))
    layer_norm = not uses_images or extractor in (FlattenExtractor, SmallCNN, ImpalaCNN, DictExtractor)
    has_dense_layer = issubclass(extractor, NatureCNN) or (
        extractor is SmallCNN and passed_extractor_kwargs.get("features_dim")
    )
    uses_layer_norm = passed_kwargs.get("layer_norm", layer_norm)
    return dict(
        features_extractor_class=default_extractor,
        features_extractor_kwargs=_select_extractor_kwargs(extractor, space, passed_extractor_kwargs.get("max_side")),
        net_arch=[] if has_dense_layer else {GridCNN: [128], SmallCNN: [128], ImpalaCNN: [512]}.get(extractor, [128, 128]),
        activation_fn=nn.ReLU,
        dueling="mean",
        stream_arch=[512] if extractor is NatureConvolutions and not passed_extractor_kwargs.get("features_dim") else [],
        layer_norm=layer_norm,
        standardize_inputs=bool(uses_layer_norm) and can_standardize(space, extractor, uses_images),
        gap_gain=10.0 if uses_layer_norm else 1.0,
        noise_decay=40.0 if uses_layer_norm else 0.0,
        n_quantiles=None,
        max_flat_actions=MAX_FLAT_ACTIONS,
    )


def get_self_play_architecture(
    policy_class: type, space: spaces.Space, normalize_images: bool, passed_kwargs: Keywords, n_actions: int
) -> Keywords:
    """Return the defaults for a two-player game."""
    architecture = get_default_architecture(policy_class, space, normalize_images, passed_kwargs)
    # The gaps between a game's actions are as large as its values, and widening them only slows learning.
    # Its TD errors stay large because the positions are hard, not because the rewards are noisy.
    architecture.update(gap_gain=1.0, noise_decay=0.0)
    extractor = passed_kwargs.get("features_extractor_class", architecture["features_extractor_class"])
    boards = [part for part in get_subspaces(space).values() if extractor is GridCNN or (is_image(part) and is_board(part))]
    if extractor not in (GridCNN, DictExtractor) or not boards:
        return architecture
    grid_kwargs = dict(kernel_size=5, line_features=16)
    architecture.update(net_arch=[128])
    passed_extractor_kwargs = passed_kwargs.get("features_extractor_kwargs", {})
    if n_actions in get_board_sides(boards[0]) and _keeps_line_features(passed_extractor_kwargs):
        # Each line's features can give its action's value directly. A dense layer would memorize positions instead.
        grid_kwargs = dict(kernel_size=7, line_features=48, maps=0)
        architecture.update(net_arch=[])
    architecture["features_extractor_kwargs"].update(grid_kwargs if extractor is GridCNN else dict(grid_kwargs=grid_kwargs))
    return architecture


def _keeps_line_features(extractor_kwargs: Keywords) -> bool:
    """Unlike the keywords of a ``GridCNN``, a ``DictExtractor``'s ``grid_kwargs`` replace all the defaults."""
    if "grid_kwargs" in extractor_kwargs:
        return bool((extractor_kwargs["grid_kwargs"] or {}).get("line_features"))
    return bool(extractor_kwargs.get("grid_cnn", True) and extractor_kwargs.get("line_features", True))


def align_with_board(extractor: nn.Module, space: spaces.Space, modules: Sequence[nn.Module], n_actions: int) -> None:
    """Call ``GridCNN.align_layers`` of the first board, for the ``modules`` from the features to the actions."""
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    if isinstance(extractor, GridCNN):
        extractor.align_layers(layers, 0, n_actions)
    elif isinstance(extractor, DictExtractor):
        for key, _, features in get_feature_slices(space, extractor.image_widths):
            if key is not None and isinstance(part := extractor.extractors[key], GridCNN):
                part.align_layers(layers, features.start, n_actions)
                return


def can_standardize(space: spaces.Space, extractor: type, has_cnn: bool) -> bool:
    flattened_subspaces = [
        part for part in get_subspaces(space).values() if not (extractor is DictExtractor and is_image(part))
    ]
    flattens_inputs = extractor in (FlattenExtractor, DictExtractor) or (extractor is CombinedExtractor and not has_cnn)
    return flattens_inputs and any(map(is_numeric, flattened_subspaces))
