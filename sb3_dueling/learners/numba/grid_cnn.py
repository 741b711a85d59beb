"""``GridCNN`` for the Numba backend. Boards are sparse, so each nonzero input adds its filters to the neighboring cells."""

from typing import cast

import numpy as np
import torch as th
from torch import nn

from sb3_dueling.jit import kernel, subroutine
from sb3_dueling.learners.numba.extractors import Extractor, FlatExtractor, check_layer
from sb3_dueling.learners.numba.matmul import copy_matrix, matmul
from sb3_dueling.learners.numba.memory import GradientBuffer, allocate_scratch
from sb3_dueling.networks import DictExtractor, DuelingQNetwork, GridCNN
from sb3_dueling.spaces import get_feature_slices
from sb3_dueling.type_aliases import Observations

ZERO = np.float32(0)
# The convolution's weight and bias. With line features also the line bias, and the weight and bias of the row layer and
# of the column layer.
type Parameters = tuple[np.ndarray, ...]


class GridCNNExtractor(Extractor):
    """Raises ``UnsupportedPolicyError`` if the extractor's layers have been modified."""

    def __init__(self, extractor: GridCNN, gradients: GradientBuffer) -> None:
        self._to_channels_last = extractor.scaler.to_channels_last
        self._input_shift = extractor.scaler.shift.numpy()
        self._input_scale = extractor.scaler.scale.numpy()
        n_channels = extractor.scaler.shape[2]
        n_filters = extractor.filters
        convolution = extractor.convolution
        radius = convolution.kernel_size[0] // 2 if type(convolution) is nn.Conv2d else 0
        check_layer(convolution, nn.Conv2d(n_channels, n_filters, 2 * radius + 1, padding=radius, device="meta"))
        parameters = list(convolution.parameters())
        if extractor.line_features:
            parameters.append(extractor.line_bias)
            for layer in (extractor.row_layer, extractor.column_layer):
                check_layer(layer, nn.Linear(n_filters, extractor.line_features, device="meta"))
                parameters += layer.parameters()
        self._forward = _forward_sums if extractor.line_features else _forward_maxima
        self._backward = _backward_sums if extractor.line_features else _backward_maxima
        self._parameters = tuple(parameter.detach().numpy() for parameter in parameters)
        self._gradients = tuple(gradients.claim(parameter).numpy() for parameter in parameters)
        self._n_maps = extractor.maps
        self._scale = np.float32(extractor.MAP_SCALE)
        self.n_rows = self.n_features = extractor.features_dim

    def forward(self, observations: np.ndarray, workspace: np.ndarray, training: bool = False) -> None:
        boards = np.ascontiguousarray(self._to_channels_last(observations), np.float32)
        if np.count_nonzero(self._input_shift) or np.count_nonzero(self._input_scale != 1):
            boards = (boards - self._input_shift) * self._input_scale
        saved = self._forward(boards, self._parameters, self._n_maps, self._scale, training, workspace)
        if training:
            self._training_state = boards, saved

    def backward(self, workspace: np.ndarray, gradients: np.ndarray) -> list[th.Tensor]:
        self._backward(
            *self._training_state, self._parameters, self._gradients, self._n_maps, self._scale, workspace, gradients
        )
        return []


class DictGridExtractor(FlatExtractor):
    """A ``DictExtractor`` whose images are all boards."""

    def __init__(self, network: DuelingQNetwork, gradients: GradientBuffer) -> None:
        module = cast(DictExtractor, network.features_extractor)
        super().__init__(network, module.image_widths)
        self._boards = [
            (key, GridCNNExtractor(cast(GridCNN, module.extractors[key]), gradients), rows)
            for key, _, rows in get_feature_slices(network.input_space, module.image_widths)
            if key is not None and key in module.image_widths
        ]

    def forward(self, observations: Observations, workspace: np.ndarray, training: bool = False) -> None:
        super().forward(observations, workspace)
        for key, extractor, rows in self._boards:
            extractor.forward(observations[key], workspace[rows], training)

    def backward(self, workspace: np.ndarray, gradients: np.ndarray) -> list[th.Tensor]:
        for _, extractor, rows in self._boards:
            extractor.backward(workspace[rows], gradients[rows])
        return []


# One board's outputs are (height, width * filters). An input contributes to adjacent cells in each of kernel_size rows,
# which takes one vectorized loop for each row. Indices are unsigned, since Numba's check for negative ones prevents that.


@kernel
def _forward_maxima(
    boards: np.ndarray, parameters: Parameters, n_maps: int, scale: np.float32, training: bool, workspace: np.ndarray
) -> np.ndarray:
    """Return the cell index of each filter's maximum, (batch, filters)."""
    weight, bias = parameters
    batch, height, width, n_channels = boards.shape
    n_filters, _, kernel_size, _ = weight.shape
    flipped_weight = allocate_scratch(n_channels * kernel_size, kernel_size * n_filters)
    _copy_flipped(weight, flipped_weight, True)
    outputs = allocate_scratch(height, width * n_filters)
    cells = outputs.reshape(height * width, n_filters)
    maxima = np.empty(n_filters, np.float32)
    argmax_cells = np.zeros(n_filters, np.float32)
    saved_cells = np.empty((batch, n_filters), np.int32)
    for item in range(batch):
        outputs.fill(0)
        _convolve(boards[item], flipped_weight, outputs, kernel_size, False)
        maxima.fill(-np.inf)
        for cell in range(height * width):
            for index in range(n_filters):
                value = cells[cell, index]
                argmax_cells[index] = np.float32(cell) if value > maxima[index] else argmax_cells[index]
                maxima[index] = value if value > maxima[index] else maxima[index]
            for index in range(n_maps):
                value = cells[cell, index] + bias[index]
                workspace[n_filters + index * height * width + cell, item] = 0 if value < 0 else value * scale
        for index in range(n_filters):
            workspace[index, item] = max(maxima[index] + bias[index], 0)
        for index in range(n_filters if training else 0):
            saved_cells[item, index] = argmax_cells[index]
    return saved_cells


@kernel
def _backward_maxima(
    boards: np.ndarray,
    argmax_cells: np.ndarray,
    parameters: Parameters,
    parameter_gradients: Parameters,
    n_maps: int,
    scale: np.float32,
    workspace: np.ndarray,
    gradients: np.ndarray,
) -> None:
    weight_gradient, bias_gradient = parameter_gradients
    batch, height, width, n_channels = boards.shape
    n_filters, _, kernel_size, _ = weight_gradient.shape
    flipped_gradient = allocate_scratch(n_channels * kernel_size, kernel_size * n_filters)
    flipped_gradient.fill(0)
    output_gradient = allocate_scratch(height, width * n_filters)
    cells = output_gradient.reshape(height * width, n_filters)
    bias_gradient.fill(0)
    for item in range(batch):
        output_gradient.fill(0)
        for index in range(n_maps):
            total = ZERO
            for cell in range(height * width):
                feature = np.uintp(n_filters + index * height * width + cell)
                gradient = gradients[feature, item] * (scale if workspace[feature, item] > 0 else ZERO)
                cells[cell, index] = gradient
                total += gradient
            bias_gradient[index] += total
        for index in range(n_filters):
            if workspace[index, item] > 0:
                cells[argmax_cells[item, index], index] += gradients[index, item]
                bias_gradient[index] += gradients[index, item]
        _convolve(boards[item], flipped_gradient, output_gradient, kernel_size, True)
    _copy_flipped(weight_gradient, flipped_gradient, False)


@kernel
def _forward_sums(
    boards: np.ndarray, parameters: Parameters, n_maps: int, scale: np.float32, training: bool, workspace: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of the rows and then the columns, (lines, batch, filters), and if ``training`` the ReLU's mask."""
    weight, bias, line_bias, row_weight, row_bias, column_weight, column_bias = parameters
    batch, height, width, n_channels = boards.shape
    n_filters, _, kernel_size, _ = weight.shape
    flipped_weight = allocate_scratch(n_channels * kernel_size, kernel_size * n_filters)
    _copy_flipped(weight, flipped_weight, True)
    outputs = allocate_scratch(height, width * n_filters)
    cells = outputs.reshape(height, width, n_filters)
    flat_outputs = outputs.reshape(-1)
    biases = np.empty(cells.shape, np.float32)
    flat_biases = biases.reshape(-1)
    for y in range(height):
        for x in range(width):
            for index in range(n_filters):
                biases[y, x, index] = bias[index] + line_bias[y, index] + line_bias[height + x, index]
    line_sums = np.zeros((height + width, batch, n_filters), np.float32)
    board_sums = np.zeros((batch, n_filters), np.float32)
    is_active = np.empty((batch, outputs.size if training else 0), np.uint8)
    for item in range(batch):
        for index in range(outputs.size):
            flat_outputs[index] = flat_biases[index]
        _convolve(boards[item], flipped_weight, outputs, kernel_size, False)
        for index in range(is_active.shape[1]):
            is_active[item, index] = flat_outputs[index] > 0
        for y in range(height):
            for x in range(width):
                column = np.uintp(height + x)
                for index in range(n_filters):
                    value = cells[y, x, index]
                    value = ZERO if value < 0 else value
                    line_sums[y, item, index] += value
                    line_sums[column, item, index] += value
                for index in range(n_maps):
                    value = cells[y, x, index]
                    workspace[np.uintp(n_filters + (index * height + y) * width + x), item] = (
                        ZERO if value < 0 else value * scale
                    )
            for index in range(n_filters):
                board_sums[item, index] += line_sums[y, item, index] * scale
    copy_matrix(board_sums.T, workspace)
    start = n_filters + n_maps * height * width
    start = _forward_lines(line_sums[:height], row_weight, row_bias, workspace, start)
    _forward_lines(line_sums[height:], column_weight, column_bias, workspace, start)
    return line_sums, is_active


@kernel
def _backward_sums(
    boards: np.ndarray,
    saved: tuple[np.ndarray, np.ndarray],
    parameters: Parameters,
    parameter_gradients: Parameters,
    n_maps: int,
    scale: np.float32,
    workspace: np.ndarray,
    gradients: np.ndarray,
) -> None:
    line_sums, is_active = saved
    weight_gradient, bias_gradient, line_bias_gradient = parameter_gradients[:3]
    batch, height, width, n_channels = boards.shape
    n_filters, _, kernel_size, _ = weight_gradient.shape
    line_gradient = np.empty(line_sums.shape, np.float32)
    board_gradient = np.empty((batch, n_filters), np.float32)
    copy_matrix(gradients[:n_filters].T, board_gradient)
    start = n_filters + n_maps * height * width
    start = _backward_lines(
        line_sums[:height], parameters[3], parameter_gradients[3:5], workspace, gradients, start, line_gradient[:height]
    )
    _backward_lines(
        line_sums[height:], parameters[5], parameter_gradients[5:7], workspace, gradients, start, line_gradient[height:]
    )
    flipped_gradient = allocate_scratch(n_channels * kernel_size, kernel_size * n_filters)
    flipped_gradient.fill(0)
    output_gradient = allocate_scratch(height, width * n_filters)
    cells = output_gradient.reshape(height, width, n_filters)
    flat_gradient = output_gradient.reshape(-1)
    cell_totals = np.zeros(cells.shape, np.float32)
    flat_totals = cell_totals.reshape(-1)
    for item in range(batch):
        for y in range(height):
            for index in range(n_filters):
                line_gradient[y, item, index] += board_gradient[item, index] * scale
            for x in range(width):
                column = np.uintp(height + x)
                for index in range(n_filters):
                    cells[y, x, index] = line_gradient[y, item, index] + line_gradient[column, item, index]
                for index in range(n_maps):
                    cells[y, x, index] += gradients[np.uintp(n_filters + (index * height + y) * width + x), item] * scale
        for index in range(output_gradient.size):
            gradient = flat_gradient[index] = flat_gradient[index] * np.float32(is_active[item, index])
            flat_totals[index] += gradient
        _convolve(boards[item], flipped_gradient, output_gradient, kernel_size, True)
    _copy_flipped(weight_gradient, flipped_gradient, False)
    bias_gradient.fill(0)
    line_bias_gradient.fill(0)
    for y in range(height):
        for x in range(width):
            for index in range(n_filters):
                bias_gradient[index] += cell_totals[y, x, index]
                line_bias_gradient[y, index] += cell_totals[y, x, index]
                line_bias_gradient[height + x, index] += cell_totals[y, x, index]


@subroutine
def _forward_lines(sums: np.ndarray, weight: np.ndarray, bias: np.ndarray, workspace: np.ndarray, start: int) -> int:
    """Apply a dense layer and ReLU to each line. Fill the workspace from the row ``start``, and return the next row."""
    n_lines, batch, n_filters = sums.shape
    products = allocate_scratch(n_lines * batch, len(bias))
    matmul(sums.reshape(n_lines * batch, n_filters), weight.T, products, False)
    for row in range(len(products)):
        for index in range(len(bias)):
            value = products[row, index] + bias[index]
            products[row, index] = ZERO if value < 0 else value
    for line in range(n_lines):
        copy_matrix(products[line * batch : (line + 1) * batch].T, workspace[start + line * len(bias) :])
    return start + n_lines * len(bias)


@subroutine
def _backward_lines(
    sums: np.ndarray,
    weight: np.ndarray,
    layer_gradients: Parameters,
    workspace: np.ndarray,
    gradients: np.ndarray,
    start: int,
    sum_gradient: np.ndarray,
) -> int:
    """Fill ``layer_gradients`` and ``sum_gradient`` for ``_forward_lines``, and return the next row of the workspace."""
    weight_gradient, bias_gradient = layer_gradients
    weight_gradient.fill(0)
    bias_gradient.fill(0)
    for line in range(len(sums)):
        features = workspace[start : start + len(weight)]
        feature_gradient = gradients[start : start + len(weight)]
        for index in range(len(weight)):
            total = ZERO
            for item in range(features.shape[1]):
                gradient = feature_gradient[index, item]
                gradient = feature_gradient[index, item] = gradient if features[index, item] > 0 else ZERO
                total += gradient
            bias_gradient[index] += total
        matmul(feature_gradient, sums[line], weight_gradient, True)
        matmul(feature_gradient.T, weight, sum_gradient[line], False)
        start += len(weight)
    return start


@subroutine
def _copy_flipped(weight: np.ndarray, flipped: np.ndarray, to_flipped: bool) -> None:
    """Copy between PyTorch's layout and (channel and y, x and filter), in which y and x are reversed."""
    n_filters, n_channels, kernel_size, _ = weight.shape
    n_cells = kernel_size * kernel_size
    by_filter = weight.reshape(n_filters, n_channels * n_cells)
    by_cell = flipped.reshape(n_channels * n_cells, n_filters)
    for channel in range(n_channels):
        for cell in range(n_cells):
            column = np.uintp(channel * n_cells + cell)
            row = np.uintp((channel + 1) * n_cells - 1 - cell)
            for index in range(n_filters):
                if to_flipped:
                    by_cell[row, index] = by_filter[index, column]
                else:
                    by_filter[index, column] = by_cell[row, index]


@subroutine
def _convolve(board: np.ndarray, flipped: np.ndarray, outputs: np.ndarray, kernel_size: int, is_backward: bool) -> None:
    """Add the convolution to ``outputs``. If ``is_backward``, both arrays are gradients, and it adds to ``flipped``."""
    height, width, n_channels = board.shape
    n_filters = flipped.shape[1] // kernel_size
    radius = kernel_size // 2
    for y in range(height):
        for x in range(width):
            left = max(x - radius, 0)
            length = np.uintp((min(x + radius + 1, width) - left) * n_filters)
            output_start = np.uintp(left * n_filters)
            weight_start = np.uintp((left - x + radius) * n_filters)
            for channel in range(n_channels):
                value = board[y, x, channel]
                if value != 0:
                    for output_y in range(max(y - radius, 0), min(y + radius + 1, height)):
                        output_row = np.uintp(output_y)
                        weight_row = np.uintp(channel * kernel_size + output_y - y + radius)
                        if is_backward:
                            for index in range(length):
                                flipped[weight_row, weight_start + index] += value * outputs[output_row, output_start + index]
                        else:
                            for index in range(length):
                                outputs[output_row, output_start + index] += value * flipped[weight_row, weight_start + index]
