"""The policies: SB3's ``DQNPolicy`` with a dueling Q-network, and a subclass for each default extractor."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_dueling import td, validation
from sb3_dueling.actions import ActionEncoding, count_choices
from sb3_dueling.batch import to_numpy
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.masks import MaskState, select_latest_masks
from sb3_dueling.nesting import match_flat_space
from sb3_dueling.networks import DictExtractor, DuelingQNetwork, GridCNN, ImpalaCNN, NatureConvolutions, SmallCNN
from sb3_dueling.networks.architecture import ARCHITECTURE, can_standardize, get_default_architecture
from sb3_dueling.networks.boards import is_board
from sb3_dueling.serialization.migrations import migrate_policy_arguments
from sb3_dueling.spaces import (
    NON_FINITE_PREDICT_INPUT,
    CategoryValidator,
    check_finite,
    get_batch_size,
    get_subspaces,
    has_images,
    is_image,
    join_parts,
    split_parts,
)
from sb3_dueling.type_aliases import Observations

MAX_QUANTILES = 1024  # the loss takes memory for each pair of quantiles
MAX_FLAT_ACTIONS_LIMIT = 2**20
MAX_LAYER_WEIGHTS = 10**9  # 20 GB with the target network, the gradient and Adam's state


def _get_extractor_class(policy_class: type, policy_kwargs: object) -> type[BaseFeaturesExtractor] | None:
    extractor = policy_kwargs.get("features_extractor_class") if isinstance(policy_kwargs, dict) else None
    return extractor or getattr(policy_class, "default_extractor_class", None)


def preserves_spatial_layout(policy_class: type, policy_kwargs: object) -> bool:
    """Whether the policy's extractor uses the spatial layout of an image or a board, instead of flattening it."""
    return _get_extractor_class(policy_class, policy_kwargs) is not FlattenExtractor


def uses_image_defaults(policy_class: type, policy_kwargs: object, observation_space: spaces.Space) -> bool:
    """Whether the policy treats the observations as images."""
    extractor = _get_extractor_class(policy_class, policy_kwargs)
    if extractor in (FlattenExtractor, GridCNN):
        return False
    subspaces = get_subspaces(observation_space).values()
    images = [subspace for subspace in subspaces if issubclass(policy_class, CnnPolicy) or is_image(subspace)]
    # With these extractors, a board learns faster with the defaults for vectors.
    return bool(images) and not (extractor in (SmallCNN, DictExtractor) and all(map(is_board, images)))


def check_network_size(
    policy_class: type,
    policy_kwargs: dict[str, Any],
    observation_space: spaces.Space,
    action_space: spaces.Space,
) -> None:
    """Reject spaces whose input or output layer would exceed ``MAX_LAYER_WEIGHTS``, before anything is allocated."""
    if not issubclass(policy_class, DuelingDQNPolicy) or policy_class.__init__ is not DuelingDQNPolicy.__init__:
        return  # a subclass may choose other layers
    passed_kwargs = {name: value for name, value in policy_kwargs.items() if value is not None}
    extractor = passed_kwargs.get("features_extractor_class", policy_class.default_extractor_class)
    defaults = dict(net_arch=[128], stream_arch=[])
    widths = [
        size for name in defaults for size in validation.check_layer_sizes(name, passed_kwargs.get(name, defaults[name]))
    ]
    n_choices = count_choices(action_space)
    n_features = sum(
        int(get_flattened_obs_dim(subspace))
        for subspace in get_subspaces(observation_space).values()
        if extractor is FlattenExtractor or (extractor in (DictExtractor, CombinedExtractor) and not is_image(subspace))
    )
    layers = (
        ("action_space", n_choices, "actions", widths[-1] if widths else 1, "split the action into MultiDiscrete parts"),
        ("observation_space", n_features, "features or categories", (widths or [n_choices])[0], "use fewer inputs"),
    )
    for name, size, unit, width, hint in layers:
        if size * width > MAX_LAYER_WEIGHTS:
            raise ValueError(
                f"`{name}` has {size:,} {unit}. The limit is {MAX_LAYER_WEIGHTS // width:,} with a layer of {width:,} units "
                f"({MAX_LAYER_WEIGHTS:,} weights): {hint}, or pass a narrower `net_arch` in `policy_kwargs`."
            )


class DuelingDQNPolicy(DQNPolicy):
    """
    Policy with an online and a target dueling Q-network. It takes the arguments of SB3's ``DQNPolicy``, and:

    :param net_arch: Hidden layers of the trunk that both streams share
    :param dueling: What is subtracted from the advantages: their ``"mean"``, their ``"max"`` or nothing (``"sum"``).
        ``False`` gives a single-stream Q-network, with the layers of ``net_arch`` and then those of ``stream_arch``.
    :param stream_arch: Hidden layers of each stream
    :param layer_norm: Whether a ``LayerNorm`` follows each hidden layer. By default, unless images go through
        the Nature network or a custom extractor.
    :param standardize_inputs: Whether to standardize ``Box`` observations by the statistics of the replay buffer.
        By default, along with ``layer_norm`` when the extractor only flattens them.
    :param gap_gain: How many times wider the gaps between actions are inside the network than in Q, so that its errors
        change fewer choices. By default, above 1 along with ``layer_norm``.
    :param noise_decay: The weight decay of the first dense layer if the targets were pure noise. It falls with the square of
        the noise fraction, and keeps the network from overfitting noise. By default, above 0 along with ``layer_norm``.
    :param n_quantiles: Number of quantiles of the return to predict for each action (Dabney et al. 2018). Q is their mean.
        By default the head predicts Q alone.
    :param max_flat_actions: A ``MultiDiscrete`` or ``MultiBinary`` space with up to this many combinations gets an output
        for each. A larger one gets a branch for each part, which cannot represent interactions between the parts.
    """

    default_extractor_class: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    q_net: DuelingQNetwork
    q_net_target: DuelingQNetwork

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        dueling: str | bool | None = None,
        stream_arch: list[int] | None = None,
        layer_norm: bool | None = None,
        standardize_inputs: bool | None = None,
        gap_gain: float | None = None,
        noise_decay: float | None = None,
        n_quantiles: int | None = None,
        max_flat_actions: int | None = None,
    ) -> None:
        arguments = locals()
        passed_kwargs = {name: arguments[name] for name in ARCHITECTURE if arguments[name] is not None}
        find_defaults = vars(self).pop("_find_defaults", get_default_architecture)
        defaults = find_defaults(type(self), observation_space, normalize_images, passed_kwargs)
        resolved = defaults | passed_kwargs
        extractor_class = resolved["features_extractor_class"]
        # A new dict, since SB3 mutates it.
        extractor_kwargs = defaults["features_extractor_kwargs"] | resolved["features_extractor_kwargs"]
        standardize = validation.check_bool("standardize_inputs", resolved["standardize_inputs"])
        uses_images = has_images(observation_space, normalize_images and not extractor_kwargs.get("normalized_image"))
        if standardize and not can_standardize(observation_space, extractor_class, uses_images):
            validation.raise_invalid_value(
                "standardize_inputs", True, "False, unless Box observations go through the default extractor"
            )
        self.defaults = defaults
        self.noise_decay = validation.check_non_negative("noise_decay", resolved["noise_decay"])
        dueling = "mean" if resolved["dueling"] is True else resolved["dueling"]
        self.head_args: dict[str, Any] = dict(
            dueling=validation.make_choice_check(*td.DUELING_MODES)("dueling", dueling),
            stream_arch=validation.check_layer_sizes("stream_arch", resolved["stream_arch"]),
            layer_norm=validation.check_bool("layer_norm", resolved["layer_norm"]),
            standardize_inputs=standardize,
            gap_gain=validation.make_number_check("a number from 1 to 100", lambda gain: 1 <= gain <= 100)(
                "gap_gain", resolved["gap_gain"]
            ),
            n_quantiles=validation.make_optional_check(validation.make_integer_check(1, MAX_QUANTILES))(
                "n_quantiles", resolved["n_quantiles"]
            ),
            max_flat_actions=validation.make_integer_check(1, MAX_FLAT_ACTIONS_LIMIT)(
                "max_flat_actions", resolved["max_flat_actions"]
            ),
        )
        self.action_encoding = ActionEncoding(action_space, self.head_args["max_flat_actions"])
        super().__init__(
            observation_space,
            action_space,  # type: ignore[arg-type]  # SB3's DQN supports only Discrete
            lr_schedule,
            validation.check_layer_sizes("net_arch", resolved["net_arch"]),
            resolved["activation_fn"],
            extractor_class,
            extractor_kwargs,
            normalize_images,
            optimizer_class,
            optimizer_kwargs,
        )

    @property
    def architecture(self) -> dict[str, Any]:
        """The keywords that rebuild this network independently of the defaults."""
        return {name: self.head_args.get(name, getattr(self, name, None)) for name in ARCHITECTURE}

    def make_q_net(self) -> DuelingQNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return DuelingQNetwork(**net_args, **self.head_args).to(self.device)

    def sync_optimizer_parameters(self) -> None:
        """If layers were replaced after the optimizer was built, replace their parameters in it too."""
        group, *other_groups = self.optimizer.param_groups
        optimized_parameters = set(group["params"])
        stale_parameters = optimized_parameters - set(self.parameters())
        if not other_groups and stale_parameters and set(self.q_net.parameters()) - optimized_parameters:
            group["params"] = list(self.q_net.parameters())
            for parameter in stale_parameters:
                self.optimizer.state.pop(parameter, None)

    def _get_state_buffers(self) -> list[th.Tensor]:
        return [value for value in self.state_dict(keep_vars=True).values() if not isinstance(value, nn.Parameter)]

    def parameters_to_vector(self) -> np.ndarray:
        """Return the parameters, followed by the buffers: Q-values depend on the normalization statistics too."""
        return th.cat([tensor.flatten() for tensor in (*self.parameters(), *self._get_state_buffers())]).numpy(force=True)

    @th.no_grad()
    def load_from_vector(self, vector: np.ndarray) -> None:
        """Load the result of ``parameters_to_vector``, or a vector of the parameters alone."""
        tensors: list[th.Tensor] = list(self.parameters())
        if len(vector) != sum(tensor.numel() for tensor in tensors):
            tensors += self._get_state_buffers()
        sizes = [tensor.numel() for tensor in tensors]
        if len(vector) != sum(sizes):
            raise ValueError(f"`vector` has {len(vector)} values, but the policy has {sum(sizes)}.")
        for tensor, values in zip(tensors, th.as_tensor(vector).split(sizes), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def obs_to_tensor(self, observation: Observations) -> tuple[PyTorchObs, bool]:
        tensors, vectorized = super().obs_to_tensor(observation)
        CategoryValidator(self.observation_space).validate(tensors)
        return tensors, vectorized

    @cached_property
    def mask_state(self) -> MaskState:
        """A model replaces this with the instance that it saves."""
        return MaskState()

    @cached_property
    def encoder(self) -> InputEncoder:
        """Converts the arguments of ``predict`` to the networks' ``observation_space``. A model replaces it."""
        return InputEncoder(self.observation_space, self.action_space)

    @contextmanager
    def ignore_masks(self) -> Iterator[None]:
        """For a caller that applies the masks itself."""
        mask_state = self.mask_state
        self.mask_state = MaskState(use_masking=False)
        try:
            yield
        finally:
            self.mask_state = mask_state

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy action of ``DuelingDoubleDQN.predict``, whose arguments it takes."""
        encoder = self.encoder
        batch, n_rows, vectorized = convert_to_batch(observation, self)
        check_finite("observation", batch, NON_FINITE_PREDICT_INPUT)
        masks = self.mask_state.find_masks(
            action_masks, observation, batch, n_rows, episode_start, encoder.observation_space, self.q_net.actions
        )
        inputs, state = encoder.encode_arguments(batch, n_rows, state, episode_start)
        self.set_training_mode(False)
        with th.no_grad():
            tensors, _ = self.obs_to_tensor(inputs)
            if masks is None:
                action_tensor = self._predict(tensors, deterministic=deterministic)
            else:
                action_tensor = self._select_legal_actions(tensors, th.tensor(masks, device=self.device), deterministic)
        actions = action_tensor.numpy(force=True).reshape(-1, *self.q_net.actions.shape).astype(self.action_space.dtype)
        return actions if vectorized else actions.squeeze(0), encoder.advance_state(state, batch, actions)

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        if isinstance(obs, dict) and self.mask_state.reads_observation(self.observation_space, self.q_net.actions):
            return self._select_legal_actions(obs, select_latest_masks(obs, self.q_net.actions) != 0, deterministic)
        return super()._predict(obs, deterministic)

    def _select_legal_actions(self, obs: PyTorchObs, masks: th.Tensor, deterministic: bool) -> th.Tensor:
        actions = self.q_net.actions
        scores = self.q_net(obs)
        if overrides_predict(self):  # its action has precedence, unless a mask forbids it
            with self.ignore_masks():
                indices = actions.from_env(to_numpy(self._predict(obs, deterministic)))
            scores = scores.masked_fill(th.as_tensor(actions.one_hot_encode(indices), device=scores.device), th.inf)
        return actions.to_env(actions.select_greedy_actions(scores, actions.to_output_masks(masks)))

    def save(self, path: str) -> None:
        """Like SB3's, but the file also records how the policy uses masks and encodes observations."""
        data = self._get_constructor_parameters()
        encoder = dict(self.encoder.options, observation_space=self.encoder.observation_space)
        th.save(dict(state_dict=self.state_dict(), data=data, mask_state=asdict(self.mask_state), encoder=encoder), path)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        device = get_device(device)
        contents = th.load(path, map_location=device, weights_only=False)  # the spaces are pickled
        policy = cls(**migrate_policy_arguments(contents["data"], cls))
        policy.load_state_dict(contents["state_dict"])
        policy.mask_state = MaskState(**contents.get("mask_state", {}))
        if "encoder" in contents:
            policy.encoder = InputEncoder(action_space=policy.action_space, **contents["encoder"])
        return policy.to(device)

    def set_training_mode(self, mode: bool) -> None:
        # SB3 calls this before each rollout, and traversing the modules takes longer than an env step.
        if self.training != mode or self.q_net.training != mode:
            super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.architecture


MlpPolicy = DuelingDQNPolicy


class CnnPolicy(DuelingDQNPolicy):
    """Policy for any image or board: two small convolutions, or one for a board, then 128 units."""

    default_extractor_class: ClassVar[type[BaseFeaturesExtractor]] = SmallCNN


class NatureCnnPolicy(CnnPolicy):
    """The dueling paper's network: the Nature convolutions, then two streams of 512 units."""

    default_extractor_class = NatureConvolutions


class ImpalaCnnPolicy(CnnPolicy):
    """A residual network for long runs on a GPU."""

    default_extractor_class = ImpalaCNN


class MultiInputPolicy(DuelingDQNPolicy):
    """Policy for ``Dict`` observations."""

    default_extractor_class = DictExtractor


class GridPolicy(DuelingDQNPolicy):
    """Policy for small boards, such as MinAtar's: one convolution, then 128 units."""

    default_extractor_class = GridCNN


def build_policy(
    policy_class: type, defaults: dict[str, Any] | Callable[..., dict[str, Any]] | None, *args: Any, **kwargs: Any
) -> DuelingDQNPolicy:
    """``defaults`` are those that a model saved, a function that replaces ``get_default_architecture``, or None."""
    if not issubclass(policy_class, DuelingDQNPolicy):
        names = '"MlpPolicy", "CnnPolicy", "NatureCnnPolicy", "ImpalaCnnPolicy", "MultiInputPolicy", "GridPolicy"'
        validation.raise_invalid_value("policy", policy_class, f"{names} or a subclass of those in sb3_dueling")
    if policy_class.__init__ is DuelingDQNPolicy.__init__:
        validation.check_keys("policy_kwargs", kwargs, list(inspect.signature(policy_class).parameters)[3:])
    # ``defaults`` cannot be a constructor argument: a subclass may take no keywords, or pass some of its own.
    policy = policy_class.__new__(policy_class)
    if defaults:
        vars(policy)["_find_defaults"] = defaults if callable(defaults) else lambda *_: defaults
    policy_class.__init__(policy, *args, **kwargs)
    return policy


def overrides_predict(policy: DuelingDQNPolicy) -> bool:
    """Whether a subclass of the policy or its network overrides greedy action selection."""
    methods = type(policy).predict, type(policy)._predict, getattr(type(policy.q_net), "_predict", None)
    return methods != (DuelingDQNPolicy.predict, DuelingDQNPolicy._predict, DuelingQNetwork._predict)


def convert_to_batch(observation: Any, policy: DuelingDQNPolicy) -> tuple[Observations, int, bool]:
    """Return the env's observation with a batch axis, the batch size, and whether it was already batched."""
    space = policy.encoder.observation_space
    observation = match_flat_space(observation, space)
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        DQNPolicy.predict(policy, observation)  # type: ignore[arg-type]  # raises SB3's error about the Gym API
    parts = split_parts(observation)
    subspaces = get_subspaces(space)
    if isinstance(space, spaces.Dict) and parts.keys() != subspaces.keys():
        actual_parts = f"the keys {list(parts)}" if isinstance(observation, dict) else f"a {type(observation).__name__}"
        raise ValueError(
            f"`observation` must have the parts {list(subspaces)}, but got {actual_parts}. "
            "Pass a dict or a tuple like the env's. In a batch, each part has the batch axis."
        )
    if parts.keys() == subspaces.keys():
        arrays = {key: np.asarray(part) for key, part in parts.items()}
        if all(arrays[key].shape == subspace.shape for key, subspace in subspaces.items()):
            arrays = {key: array[None] for key, array in arrays.items()}
            return join_parts(arrays), 1, False
        batch_shape = next(iter(arrays.values())).shape[:1]
        if batch_shape and all(arrays[key].shape == (*batch_shape, *(subspaces[key].shape or ())) for key in arrays):
            return join_parts(arrays), batch_shape[0], True
    # SB3 transposes images, and raises an error for any other shape mismatch.
    converter = policy if policy.encoder.is_identity else BaseModel(space, policy.action_space)
    tensors, vectorized = converter.obs_to_tensor(observation)
    return to_numpy(tensors), get_batch_size(tensors), vectorized
