"""The Q-network: an extractor, a trunk and a head."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dueling import td
from sb3_dueling.actions import MAX_FLAT_ACTIONS, ActionEncoding
from sb3_dueling.batch import map_arrays
from sb3_dueling.networks.architecture import align_with_board
from sb3_dueling.networks.boards import BoardScaler, GridCNN
from sb3_dueling.networks.extractors import is_flatten_only
from sb3_dueling.networks.heads import DuelingHead, QuantileMean, center_advantages, combine_streams, run_stream
from sb3_dueling.networks.images import DictExtractor, ImageScaler, ImpalaCNN, SmallCNN
from sb3_dueling.networks.lookup import Lookup, make_lookup_input_space, uses_lookup
from sb3_dueling.networks.scaling import Standardizer
from sb3_dueling.serialization.migrations import migrate_network
from sb3_dueling.spaces import Key, get_category_counts, get_subspaces

MAX_GAP_INCREASE = 4.0  # in units of the reward scale. Widening an already large action gap only slows learning.
CURVATURE = 0.1  # expanded outputs are about linear up to 1 / CURVATURE reward scales, and exponential beyond


class DuelingQNetwork(QNetwork):
    """
    SB3's ``QNetwork`` with a dueling head. See :class:`DuelingDQNPolicy` for the arguments.
    As in SB3, ``q_net`` maps features to Q-values, and any module that does so may replace it.
    For its outputs z, Q = ``value_offset + reward_scale * td.expand_values(z, curvature)``, in the env's units.
    """

    reward_scale: th.Tensor
    has_reward_scale: th.Tensor
    value_offset: th.Tensor
    curvature: th.Tensor
    gap_gain: th.Tensor
    max_gap_increase: th.Tensor
    _lookup_space: spaces.Space | None = None
    _flattens_inputs = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        dueling: str | bool,
        stream_arch: list[int],
        layer_norm: bool,
        standardize_inputs: bool,
        gap_gain: float = 1.0,
        n_quantiles: int | None = None,
        max_flat_actions: int = MAX_FLAT_ACTIONS,
    ) -> None:
        # Skip QNetwork's own layers: building and dropping them would consume random numbers.
        super(QNetwork, self).__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.net_arch = net_arch
        self.activation_fn = activation_fn
        self.features_dim = features_dim
        self.actions = ActionEncoding(action_space, max_flat_actions)
        self.head_args = dict(
            dueling=dueling,
            stream_arch=stream_arch,
            layer_norm=layer_norm,
            standardize_inputs=standardize_inputs,
            gap_gain=gap_gain,
            n_quantiles=n_quantiles,
            max_flat_actions=max_flat_actions,
        )
        self.n_quantiles = n_quantiles
        self.straight_through = False  # set by a learner during its forward pass: see forward()
        self._detects_pretraining = True  # until the scales are first fitted
        self._untrained_parameters: th.Tensor | None = None  # a copy from the first backward pass outside a learner
        if n_quantiles and "return_quantiles" not in inspect.signature(self.forward).parameters:
            raise ValueError(f"`n_quantiles={n_quantiles}` needs {type(self).__name__}.forward() to take `return_quantiles`.")

        image_widths = getattr(features_extractor, "image_widths", None)
        self._flattens_inputs = is_flatten_only(features_extractor) or type(features_extractor) is DictExtractor
        # A subclass may read the one-hot features, so it gets no lookup.
        subspaces = get_subspaces(observation_space) if self._flattens_inputs and type(self) is DuelingQNetwork else {}
        lookup_widths = {key: len(get_category_counts(space)) for key, space in subspaces.items() if uses_lookup(space)}
        self._lookup_space = make_lookup_input_space(observation_space) if lookup_widths else None

        def make_mlp(n_inputs: int, hidden_sizes: list[int], n_outputs: int, is_first: bool = not net_arch) -> list[nn.Module]:
            modules = create_mlp(
                n_inputs, n_outputs, hidden_sizes, activation_fn, post_linear_modules=[nn.LayerNorm] * layer_norm
            )
            if lookup_widths and is_first and modules and isinstance(modules[0], nn.Linear):
                modules[0] = Lookup(modules[0], observation_space, image_widths)
            return modules

        layers = make_mlp(features_dim, net_arch, 0, is_first=True)
        if standardize_inputs:
            layers.insert(0, Standardizer(observation_space, (image_widths or {}) | lookup_widths))
        trunk_width = net_arch[-1] if net_arch else features_dim

        def make_stream(n_outputs: int) -> list[nn.Module]:
            if n_quantiles is None:
                return make_mlp(trunk_width, stream_arch, n_outputs)
            return [*make_mlp(trunk_width, stream_arch, n_outputs * n_quantiles), QuantileMean(n_quantiles)]

        action_stream = make_stream(self.actions.n_outputs)
        align_with_board(features_extractor, observation_space, [*layers, *action_stream], self.actions.n_outputs)
        if isinstance(dueling, str):
            layers.append(DuelingHead(nn.Sequential(*make_stream(1)), nn.Sequential(*action_stream), dueling))
        else:
            layers.extend(action_stream)
        self.q_net = nn.Sequential(*layers)
        self.register_buffer("reward_scale", th.ones(()))
        self.register_buffer("has_reward_scale", th.zeros(()))  # a flag, as a float so that state dicts can be averaged
        self.register_buffer("value_offset", th.zeros(()))
        self.register_buffer("curvature", th.zeros(()))  # 0 until rewards of very different sizes occur
        # Q is the mean of the branches, so their gaps are that many times wider already.
        self.register_buffer("gap_gain", th.tensor(max(gap_gain / self.actions.n_branches, 1.0)))
        self.register_buffer("max_gap_increase", th.tensor(MAX_GAP_INCREASE))

    def forward(self, obs: PyTorchObs, return_quantiles: bool = False) -> th.Tensor:
        """
        With ``straight_through``, the gradient passes the narrowing of the gaps unchanged, which makes training advantage
        learning on the outputs. Otherwise it is the true gradient.

        :param return_quantiles: Return (batch, quantiles, actions), whose mean over the quantiles is Q
        """
        if return_quantiles and not self.n_quantiles:
            raise ValueError("`return_quantiles=True` needs a quantile head: pass `n_quantiles` in `policy_kwargs`.")
        outputs = self._compute_outputs(obs, return_quantiles)
        if (
            self._detects_pretraining
            and outputs.requires_grad
            and not self.straight_through
            and not th.compiler.is_compiling()
        ):
            outputs.register_hook(self._record_untrained_parameters)
        mean_outputs = outputs.mean(1) if return_quantiles else outputs
        if self.straight_through:
            narrowed_outputs = td.attach_gradient(self._narrow_gaps(mean_outputs.detach()), mean_outputs)
        else:
            narrowed_outputs = self._narrow_gaps(mean_outputs)
        values = td.expand_values(narrowed_outputs, self.curvature)
        if return_quantiles:
            slopes = td.compute_expansion_slope(values.detach() if self.straight_through else values, self.curvature)
            values = values[:, None] + slopes[:, None] * (outputs - mean_outputs[:, None])
        return values * self.reward_scale + self.value_offset

    def _flatten_parameters(self) -> th.Tensor:
        return th.cat([parameter.detach().flatten() for parameter in self.parameters()]).cpu()

    def _record_untrained_parameters(self, gradient: th.Tensor) -> None:
        if self._untrained_parameters is None:
            self._untrained_parameters = self._flatten_parameters()

    def _detect_pretraining(self) -> None:
        """A gradient alone, or a custom initialization alone, is not training."""
        if self._untrained_parameters is not None and not self._untrained_parameters.equal(self._flatten_parameters()):
            self._untrained_parameters = None
            self.mark_pretrained()

    def prepare_fit(self) -> None:
        """Call it before the scales are fitted. It ends the detection of pretraining."""
        self._detect_pretraining()
        self._detects_pretraining = False
        self._untrained_parameters = None

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._detect_pretraining()
        super()._save_to_state_dict(*args, **kwargs)

    def mark_pretrained(self) -> None:
        """Mark the current scales as fitted, so that the first fit preserves Q as later ones do."""
        self._detects_pretraining = False
        flags = [self.has_reward_scale, *(scaler.is_fitted for scaler in self.image_scalers.values())]
        if self.scaler:
            flags.append(self.scaler.is_fitted)
        if not any(flag.any() for flag in flags):
            for flag in flags:
                flag.fill_(1)

    def _compute_outputs(self, obs: PyTorchObs, return_quantiles: bool = False) -> th.Tensor:
        return run_stream(self.q_net, self.extract_features(obs, self.features_extractor), return_quantiles)

    def _narrow_gaps(self, outputs: th.Tensor) -> th.Tensor:
        def narrow_branch(branch: th.Tensor) -> th.Tensor:
            return td.narrow_action_gaps(branch, branch.amax(1, keepdim=True), self.gap_gain, self.max_gap_increase)

        return self.actions.map_branches(narrow_branch, outputs)

    def _convert_outputs(self, outputs: th.Tensor) -> th.Tensor:
        return td.expand_values(self._narrow_gaps(outputs), self.curvature) * self.reward_scale + self.value_offset

    @property
    def lookups(self) -> list[Lookup]:
        """The input layers that take category indices instead of one-hot encodings."""
        return [module for module in self.q_net.modules() if isinstance(module, Lookup)] if self._lookup_space else []

    @property
    def input_space(self) -> spaces.Space:
        """The space that observations are preprocessed by. A module that replaces the lookups gets one-hot encodings."""
        return self._lookup_space if self._lookup_space and self.lookups else self.observation_space

    def make_preprocessor(self) -> Callable[[PyTorchObs], PyTorchObs]:
        """Return the function from observations to the extractor's inputs. It is valid until a module is replaced."""
        scaler = self.scaler
        input_space = self.input_space

        def preprocess(obs: PyTorchObs) -> PyTorchObs:
            inputs = preprocess_obs(scaler.subtract_origin(obs) if scaler else obs, input_space, self.normalize_images)
            if self._flattens_inputs:  # a scalar ``Box`` or a category index has no axis to flatten
                inputs = map_arrays(lambda part: part[:, None] if part.ndim == 1 else part, inputs)
            return inputs

        return preprocess

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        return features_extractor(self.make_preprocessor()(obs))

    @property
    def scaler(self) -> Standardizer | None:
        """The module that standardizes the inputs, if there is one."""
        return next((module for module in self.q_net.modules() if isinstance(module, Standardizer)), None)

    @property
    def image_scalers(self) -> dict[Key, ImageScaler | BoardScaler]:
        """The scaler of each image or board by observation key, which is None unless the space is a ``Dict``."""
        extractor = self.features_extractor
        if not isinstance(extractor, DictExtractor):
            return {None: extractor.scaler} if isinstance(extractor, SmallCNN | ImpalaCNN | GridCNN) else {}
        return {
            key: cnn.scaler for key, cnn in extractor.extractors.items() if isinstance(cnn, SmallCNN | ImpalaCNN | GridCNN)
        }

    @property
    def head(self) -> DuelingHead | None:
        """The dueling head, if it is the last layer."""
        layers = self._get_layers()
        return layers[-1] if layers and type(layers[-1]) is DuelingHead else None

    @property
    def trunk(self) -> list[nn.Module]:
        """The modules from the features to the head, or to Q if there is none."""
        return self._get_layers()[:-1] if self.head else self._get_layers()

    def _has_default_forward(self) -> bool:
        return type(self).forward is DuelingQNetwork.forward

    def _get_layers(self) -> list[nn.Module]:
        return list(self.q_net) if type(self.q_net) is nn.Sequential else [self.q_net]

    def get_linear_layers(self, end: int) -> list[nn.Linear]:
        """Return the input layers (``end=0``) or the output layers (``end=-1``), or [] if any of them is not linear."""
        trunk = [layer for layer in self.trunk if not isinstance(layer, Standardizer)]
        index = -2 if end and self.n_quantiles else end  # before the QuantileMean
        streams = [self.head.value, self.head.advantage] if self.head and (end or not trunk) else trunk[index:][:1]
        modules = [stream[index] if type(stream) is nn.Sequential else stream for stream in streams]
        layers = [module for module in modules if type(module) is nn.Linear or type(module) is Lookup]
        return layers if len(layers) == len(modules) and all(layer.bias is not None for layer in layers) else []

    @th.no_grad()
    def initialize_values(self, scale: float, is_expanded: bool, offset: float) -> None:
        """Set the output scale, curvature and offset of an untrained network."""
        self.reward_scale.fill_(scale)
        self.curvature.fill_(CURVATURE * is_expanded)
        self.value_offset.fill_(offset)
        self.has_reward_scale.fill_(1)

    @th.no_grad()
    def set_reward_scale(self, scale: float, is_expanded: bool = False, reference_output: float = 1.0) -> float:
        """
        Rescale the output layers to preserve Q (van Hasselt et al. 2016, "Pop-Art"), and return their factor.

        :param is_expanded: Whether the outputs are expanded from now on
        :param reference_output: If they are expanded before or after the call, only the greedy actions and the Q of this
            output are preserved.
        """
        factor = self.reward_scale.item() / scale
        if is_expanded or self.curvature:
            reference_q = factor * td.expand_values(th.tensor(reference_output), self.curvature.cpu()).item()
            factor = (math.asinh(CURVATURE * reference_q) / CURVATURE if is_expanded else reference_q) / reference_output
            self.curvature.fill_(CURVATURE * is_expanded)
        if self._has_default_forward():
            for layer in self.get_linear_layers(-1):
                for parameter in layer.parameters():
                    parameter.mul_(factor)
            self.max_gap_increase.mul_(factor).clamp_(MAX_GAP_INCREASE / 8, MAX_GAP_INCREASE * 8)
        self.reward_scale.fill_(scale)
        return factor

    def value_and_advantages(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        """V, (batch, 1), and the centered A, (batch, choices). With no dueling head, or several parts, V is Q's mean."""
        head = self.head
        if head is None or len(self.actions.part_sizes) > 1:
            q_values = self._convert_outputs(self._compute_outputs(obs)) if self._has_default_forward() else self(obs)
            q_values = self.actions.compute_choice_values(q_values)
            return q_values.mean(1, keepdim=True), center_advantages(q_values, "mean")
        features = self._run_trunk(obs)
        value_outputs = head.value(features)
        q_values = self._convert_outputs(combine_streams(value_outputs, head.advantage(features), head.dueling))
        if head.dueling == "sum":
            advantages = q_values - self._convert_outputs(value_outputs.expand_as(q_values))
        else:
            advantages = center_advantages(q_values, head.dueling)
        return (q_values - advantages)[:, :1], advantages

    def compute_action_scores(self, obs: PyTorchObs) -> th.Tensor:
        """Return scores that rank the actions as Q does, without running the value stream."""
        if head := self.head:
            return run_stream(head.advantage, self._run_trunk(obs))
        return self._compute_outputs(obs)

    def _run_trunk(self, obs: PyTorchObs) -> th.Tensor:
        features = self.extract_features(obs, self.features_extractor)
        for layer in self.trunk:
            features = layer(features)
        return features

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.actions.to_env(self.actions.select_greedy_actions(self(observation)))

    def _load_from_state_dict(self, state: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        migrate_network(state, prefix, self)
        super()._load_from_state_dict(state, prefix, *args)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.head_args
