"""Action scores in NumPy, for a model that only predicts: PyTorch is slow on small networks, and Numba slow to load."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_dueling.learners import torch_internals
from sb3_dueling.learners.base import UnsupportedPolicyError, check_unmodified
from sb3_dueling.learners.guards import guard_network
from sb3_dueling.networks import Lookup, Standardizer, is_flatten_only
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.spaces import get_category_counts, get_subspaces, has_images

Layer = Callable[[np.ndarray], np.ndarray]  # on (features,) or (batch, features)
ZERO = np.zeros((), np.float32)  # beside an array, a plain number takes twice as long as an array without axes
_ACTIVATIONS: dict[type, Layer] = {nn.ReLU: lambda inputs: np.maximum(inputs, ZERO), nn.Tanh: np.tanh}


class NumpyInference:
    """Runs on views of the torch parameters. Raises ``UnsupportedPolicyError`` unless the network is a plain MLP."""

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        self.network = policy.q_net
        check_unmodified(self.network)
        if not is_flatten_only(self.network.features_extractor) or has_images(policy.observation_space):
            raise UnsupportedPolicyError("the extractor does more than flatten")
        self._encoders = {
            key: _make_encoder(get_category_counts(space)) for key, space in get_subspaces(self.network.input_space).items()
        }
        self._scaler = self.network.scaler
        self._origins = self._scaler.get_origin_views() if self._scaler else {}
        head = self.network.head
        self._layers = [_convert_module(module) for module in self.network.trunk + ([head.advantage] if head else [])]
        self._network_guard = guard_network(self.network)
        self._networks = torch_internals.get_members(policy)[0]  # looking up a module's attribute takes as long as a layer

    def compute_action_scores(self, observations: Any) -> np.ndarray:
        if self._scaler is not None and self._origins:
            observations = self._scaler.subtract_origin(observations, self._origins)
        if isinstance(observations, dict):
            features = np.concatenate([encode(observations[key]) for key, encode in self._encoders.items()], axis=1)
        else:
            features = self._encoders[None](observations)
        if len(features) == 1:  # NumPy is faster without broadcasting
            return _run_layers(self._layers, features[0])[None]
        return _run_layers(self._layers, features)

    def is_current(self) -> bool:
        return self._networks["q_net"] is self.network and self._network_guard()


def _run_layers(layers: list[Layer], values: np.ndarray) -> np.ndarray:
    for layer in layers:
        values = layer(values)
    return values


def _make_encoder(sizes: list[int]) -> Layer:
    """SB3's preprocessing and flattening, for a batch of one part of the observation."""
    if not sizes:
        return lambda part: part.reshape(len(part), -1).astype(np.float32)
    columns = np.repeat(range(len(sizes)), sizes)
    categories = np.concatenate([range(size) for size in sizes])

    def encode_one_hot(part: np.ndarray) -> np.ndarray:
        codes = part.reshape(len(part), -1).astype(np.int64).take(columns, axis=1) == categories
        if np.count_nonzero(codes) != part.size:
            raise ValueError(f"observation={part} is outside of its space, whose sizes are {sizes}.")
        return codes.astype(np.float32)

    return encode_one_hot


def _convert_module(module: Any) -> Layer:
    module_type = type(module)
    if module_type is nn.Sequential:
        layers = [_convert_module(each) for each in module]
        return lambda inputs: _run_layers(layers, inputs)
    if module_type is Standardizer:
        return _convert_standardizer(module)
    if module_type is nn.Linear:
        weight, bias = _view_as_array(module.weight).T, _view_as_array(module.bias)
        return lambda inputs: inputs.dot(weight) + bias
    if module_type is Lookup:
        return _convert_lookup(module)
    if module_type is nn.LayerNorm:
        return _convert_layer_norm(_view_as_array(module.weight), _view_as_array(module.bias), module.eps)
    if module_type in _ACTIVATIONS:
        return _ACTIVATIONS[module_type]
    if module_type in (nn.LeakyReLU, nn.ELU, nn.SiLU):
        return lambda inputs: module.forward(th.from_numpy(inputs)).numpy()
    raise UnsupportedPolicyError(f"there is no NumPy form of {module_type.__name__}")


def _view_as_array(tensor: th.Tensor | None) -> np.ndarray:
    if tensor is None or tensor.dtype != th.float32:
        raise UnsupportedPolicyError("a layer lacks a float32 weight or bias")
    return tensor.detach().numpy()


def _convert_standardizer(module: Standardizer) -> Layer:
    shift, scale, limit = map(_view_as_array, (module.shift, module.scale, module.limit))

    def standardize(inputs: np.ndarray) -> np.ndarray:
        outputs = (inputs - shift) * scale
        # Few observations reach the tails.
        return module.forward(th.from_numpy(inputs)).numpy() if np.count_nonzero(abs(outputs) > limit) else outputs

    return standardize


def _convert_lookup(layer: Lookup) -> Layer:
    weight = _view_as_array(layer.weight).T
    bias = _view_as_array(layer.bias)
    numbers = layer.numeric_indices.numpy()
    categories = layer.categorical_indices.numpy()
    columns, starts, sizes = layer.get_input_layout()

    def look_up(inputs: np.ndarray) -> np.ndarray:
        indices = inputs.take(categories, -1).astype(np.int64)
        if np.count_nonzero((indices < 0) | (indices >= sizes)):
            raise ValueError(f"observation={indices} is outside of its space, whose sizes are {sizes.tolist()}.")
        return weight[indices + starts].sum(-2) + inputs.take(numbers, -1).dot(weight[columns]) + bias

    return look_up


def _convert_layer_norm(gains: np.ndarray, offsets: np.ndarray, eps: float) -> Layer:
    mean_weights = np.full(len(gains), 1 / len(gains), np.float32)  # a product with these is far faster than mean()

    def normalize(inputs: np.ndarray) -> np.ndarray:
        if inputs.ndim == 1:  # the time goes into the calls, and these are the cheapest
            number = np.empty((), np.float32)
            number[()] = inputs.dot(mean_weights)
            centered = inputs - number
            number[()] = (float(centered.dot(centered)) / len(gains) + eps) ** -0.5
            centered *= number
        else:
            centered = inputs - inputs.dot(mean_weights)[:, None]
            centered /= np.sqrt(np.square(centered).dot(mean_weights) + eps)[:, None]
        centered *= gains
        centered += offsets
        return centered

    return normalize
