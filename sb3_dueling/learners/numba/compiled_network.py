"""A ``DuelingQNetwork`` translated into the table of layers that the Numba kernels run."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from sb3_dueling import td
from sb3_dueling.jit import kernel
from sb3_dueling.learners.base import UnsupportedPolicyError, check_unmodified
from sb3_dueling.learners.numba import kernels
from sb3_dueling.learners.numba.convolutions import ConvolutionExtractor
from sb3_dueling.learners.numba.extractors import Extractor, FlatExtractor, TorchExtractor
from sb3_dueling.learners.numba.grid_cnn import DictGridExtractor, GridCNNExtractor
from sb3_dueling.learners.numba.memory import AddressRegistry, GradientBuffer
from sb3_dueling.learners.supported_modules import CONVOLUTION_EXTRACTORS
from sb3_dueling.networks import DuelingQNetwork, GridCNN, Lookup, QuantileMean, Standardizer, is_flatten_only, is_grid_only
from sb3_dueling.spaces import get_batch_size

_SMOOTH_ACTIVATIONS = {nn.Tanh: kernels.TANH, nn.ELU: kernels.ELU, nn.SiLU: kernels.SILU}


class CompiledNetwork:
    """Raises ``UnsupportedPolicyError`` for a network that it does not support."""

    def __init__(self, network: DuelingQNetwork) -> None:
        check_unmodified(network)
        self.gradients = GradientBuffer(network)
        self._get_address = AddressRegistry()
        self._layers: list[np.ndarray] = []
        self._spans: list[np.ndarray] = []  # keeps the arrays alive, since the table stores only their addresses
        self.extractor = self._make_extractor(network)
        self.n_rows = self.extractor.n_rows

        head = network.head
        extractor_layers = list(network.features_extractor.linear) if isinstance(self.extractor, ConvolutionExtractor) else []  # type: ignore[arg-type]
        score_rows = trunk_rows = self._add_modules(extractor_layers + network.trunk, slice(0, self.extractor.n_features))
        n_trunk_layers = len(self._layers)
        if head is not None:
            score_rows = self._add_modules(head.advantage, trunk_rows)
        n_score_layers = len(self._layers)
        n_actions = score_rows.stop - score_rows.start
        if not n_score_layers or n_actions != network.actions.n_outputs:
            raise UnsupportedPolicyError("the network does not have one output for each action")
        if head is not None:
            value_rows = self._add_modules(head.value, trunk_rows)
            if (
                value_rows.stop - value_rows.start != 1
                or len(self._layers) == n_score_layers
                or n_trunk_layers == n_score_layers
            ):
                raise UnsupportedPolicyError("the value or advantage stream of the dueling head has been modified")
            self._layers[n_trunk_layers]["accumulates_gradient"] = True  # the value stream writes the trunk's gradient first
            self._add_layer(
                kernels.DUELING, score_rows, n_actions, value_row=value_rows.start, mode=td.DUELING_MODES.index(head.dueling)
            )
        self.table = np.array(self._layers, kernels.LAYER)
        self.quantile_table = self.table[self.table["kind"] == kernels.QUANTILE_MEAN]
        stream_rows = [score_rows] if head is None else [score_rows, value_rows]
        expected_layers = [(rows.start, (rows.stop - rows.start) * n) for rows in stream_rows if (n := network.n_quantiles)]
        if self.quantile_table[["output_start", "n_inputs"]].tolist() != expected_layers:
            raise UnsupportedPolicyError(f"the streams do not end in the mean of n_quantiles={network.n_quantiles} outputs")
        self.score_table = self.table[:n_score_layers]  # the advantages alone rank the actions
        self._score_rows = score_rows
        self.branch_offsets = np.array(network.actions.branch_offsets, np.int64)
        self._n_branches = network.actions.n_branches

    def compute_action_scores(self, observations: Any) -> np.ndarray:
        """For a batch of any size, and from any thread."""
        workspace = np.empty((self.n_rows, get_batch_size(observations)), np.float32)
        self.extractor.forward(observations, workspace)
        kernels.forward(self.score_table, workspace)
        return workspace[self._score_rows].T

    def select_greedy_actions(self, observations: Any, masks: np.ndarray) -> np.ndarray:
        """Return (batch,) indices for one branch, and else (batch, branches). ``masks`` may have one row for all."""
        batch_size = get_batch_size(observations)
        workspace = np.empty((self.n_rows, batch_size), np.float32)
        self.extractor.forward(observations, workspace)
        actions = np.empty(batch_size * self._n_branches, np.int64)
        _select_greedy_actions(self.score_table, workspace, self.branch_offsets, masks, actions)
        return actions if self._n_branches == 1 else actions.reshape(batch_size, -1)

    def _make_extractor(self, network: DuelingQNetwork) -> Extractor:
        module = network.features_extractor
        if type(module) in CONVOLUTION_EXTRACTORS:
            return ConvolutionExtractor(network, self.gradients)
        if is_grid_only(module):
            for parameter in module.parameters():
                self._get_address(parameter)  # validates the dtype, device and layout
            if isinstance(module, GridCNN):
                return GridCNNExtractor(module, self.gradients)
            return DictGridExtractor(network, self.gradients)
        return FlatExtractor(network) if is_flatten_only(module) else TorchExtractor(network, self.gradients)

    def _add_modules(self, modules: Iterable[Any], rows: slice) -> slice:
        if type(modules) not in (list, nn.Sequential):
            raise UnsupportedPolicyError(f"there is no Numba kernel for {type(modules).__name__}")
        fusable_kind = None  # the kind of the previous layer, if an activation can still be fused into it
        for module in modules:
            kind = type(module)
            width = rows.stop - rows.start
            slope = getattr(module, "negative_slope", 0)
            if kind is nn.Linear:
                parameters = self._register_parameters(module, module.out_features, width)
                rows = self._add_layer(kernels.LINEAR, rows, module.out_features, **parameters)
            elif kind is Lookup and width == len(module.starts):
                rows = self._add_layer(kernels.LOOKUP, rows, module.out_features, **self._register_lookup(module))
                kind = nn.Linear
            elif kind is nn.LayerNorm and fusable_kind is nn.Linear:
                # It overwrites its inputs, which the backward pass of a linear layer does not read.
                rows = self._add_layer(
                    kernels.LAYER_NORM, rows, width, n_saved_rows=1, eps=module.eps, **self._register_parameters(module, width)
                )
            elif kind in (nn.ReLU, nn.LeakyReLU) and fusable_kind and slope >= 0:
                self._layers[-1]["slope"] = slope
            elif kind in _SMOOTH_ACTIVATIONS and fusable_kind and getattr(module, "alpha", 1) == 1:
                rows = self._add_layer(_SMOOTH_ACTIVATIONS[kind], rows, width, n_saved_rows=width)
            elif kind is QuantileMean and fusable_kind is nn.Linear and width % module.n_quantiles == 0:
                rows = self._add_layer(kernels.QUANTILE_MEAN, rows, width // module.n_quantiles)
            elif kind is Standardizer and not self._layers:
                buffers = dict(weight=module.scale, bias=module.shift, limit=module.limit, tail_gain=module.tail_gain)
                addresses = {name: self._get_address(tensor, width) for name, tensor in buffers.items()}
                rows = self._add_layer(kernels.STANDARDIZE, rows, width, **addresses)
            else:
                raise UnsupportedPolicyError(f"there is no Numba kernel for {kind.__name__}")
            fusable_kind = kind if kind in (nn.Linear, nn.LayerNorm) else None
        return rows

    def _add_layer(self, kind: int, source: slice, n_outputs: int, n_saved_rows: int = 0, **fields: float) -> slice:
        """Append a layer, with ``n_saved_rows`` rows after its outputs for values that its backward pass reads."""
        layer = np.zeros((), kernels.LAYER)
        start = self.n_rows
        needs_input_gradient = type(self.extractor) is not FlatExtractor or any(
            previous["weight_gradient"] and previous["output_start"] <= source.start for previous in self._layers
        )
        row_fields = dict(
            input_start=source.start, n_inputs=source.stop - source.start, output_start=start, n_outputs=n_outputs
        )
        for name, value in (dict(kind=kind, slope=1, needs_input_gradient=needs_input_gradient) | row_fields | fields).items():
            layer[name] = value
        self._layers.append(layer)
        self.n_rows += n_outputs + n_saved_rows
        return slice(start, start + n_outputs)

    def _register_lookup(self, layer: Lookup) -> dict[str, Any]:
        shape = (layer.in_features, layer.out_features)
        weight = layer.weight
        bias = layer.bias
        gradient = self.gradients.claim(weight).view(shape)
        self.gradients.claimed[weight] = gradient.T  # laid out as the weights are
        self._spans.append(np.stack([layer.starts.numpy(), layer.sizes.numpy()], axis=1).astype(np.int32))
        return dict(
            weight=self._get_address(weight.T, *shape),
            weight_gradient=self._get_address(gradient),
            bias=self._get_address(bias, layer.out_features),
            bias_gradient=self._get_address(self.gradients.claim(bias)),
            spans=self._spans[-1].ctypes.data,
        )

    def _register_parameters(self, module: Any, *weight_shape: int) -> dict[str, Any]:
        fields = {}
        for name, shape in (("weight", weight_shape), ("bias", weight_shape[:1])):
            parameter = getattr(module, name)
            fields[name] = self._get_address(parameter, *shape)
            fields[f"{name}_gradient"] = self._get_address(self.gradients.claim(parameter))
        return fields


@kernel
def _select_greedy_actions(
    layers: np.ndarray, workspace: np.ndarray, branch_offsets: np.ndarray, masks: np.ndarray, actions: np.ndarray
) -> None:
    kernels.forward(layers, workspace)
    scores = workspace[layers[-1].output_start :]
    n_branches = len(branch_offsets) - 1
    for item in range(workspace.shape[1]):
        for index in range(n_branches):
            branch = slice(branch_offsets[index], branch_offsets[index + 1])
            mask = masks[min(item, len(masks) - 1)]
            actions[item * n_branches + index] = td.select_greedy_actions(scores[branch, item], mask[branch])
