"""
``SmallCNN`` and the Nature network for the Numba backend. Images pass one by one, so that activations stay in the cache.

The matrix products read the patches in place, through offset tables. The image is channels-first, and all later
activations are channels-last.
"""

import math
from typing import Any

import numpy as np
from torch import nn

from sb3_dueling.jit import kernel, subroutine
from sb3_dueling.learners.base import UnsupportedPolicyError
from sb3_dueling.learners.numba.extractors import Extractor, check_layer
from sb3_dueling.learners.numba.matmul import copy_matrix, multiply_indexed
from sb3_dueling.learners.numba.memory import (
    AddressRegistry,
    GradientBuffer,
    allocate_aligned,
    allocate_scratch,
    get_address,
    round_up_to_cache_line,
    view_floats,
)
from sb3_dueling.networks import DuelingQNetwork, ImageScaler, SmallCNN
from sb3_dueling.spaces import has_images

ZERO = np.float32(0)
type Stage = np.record  # of the dtype STAGE
_PARAMETERS = ("weight", "bias", "gain", "offset")
# A convolution, then an optional GroupNorm with one group, then ReLU. Without the norm, the addresses of its parameters are 0.
STAGE = np.dtype(
    [
        *(
            (name, np.intp) for name in ("channels", "height", "width", "top", "left", "kernel_size")
        ),  # of the inputs, with padding
        *((name, np.intp) for name in ("rows", "columns", "filters")),  # of the outputs
        *((name, np.intp) for name in ("inputs", "normalized", "inverse_std", "outputs")),  # offsets in an image's activations
        ("pitch", np.intp),  # the row stride of the outputs, including the padding of the next stage
        *((name + suffix, np.intp) for name in _PARAMETERS for suffix in ("", "_gradient")),  # addresses
        ("eps", np.float64),
    ]
)
# A stage's tables of offsets in bytes: of each patch in the inputs, of each cell in a patch, and of the rows and the
# columns of a matrix with a column for each filter.
_PATCHES, _CELLS, _ROWS, _COLUMNS = range(4)
_BIAS, _GAIN, _OFFSET = range(3)


class ConvolutionExtractor(Extractor):
    """Raises ``UnsupportedPolicyError`` if the extractor's layers have been modified."""

    def __init__(self, network: DuelingQNetwork, gradients: GradientBuffer) -> None:
        module: Any = network.features_extractor
        self._get_address = AddressRegistry()
        self._is_nature = type(module) is not SmallCNN
        # An unfitted scaler changes nothing.
        self._scaler = ImageScaler(network.observation_space, None) if self._is_nature else module.scaler
        pixel_scale = 1 / 255 if network.normalize_images and has_images(network.observation_space) else 1
        self._pixel_scale = np.float32(pixel_scale / math.prod(self._scaler.block))
        self._shift = self._scaler.shift.numpy()
        self._scale = self._scaler.scale.numpy()
        tables = []
        stages: list[np.ndarray] = []
        channels, height, width = self._scaler.shape
        if self._is_nature and self._scaler.shape != network.observation_space.shape:
            raise UnsupportedPolicyError(f"the images of shape {network.observation_space.shape} seem to have channels last")
        start = 0
        for convolution, norm in _list_stages(module):
            filters = convolution.out_channels
            kernel_size = convolution.kernel_size[0]
            stride = convolution.stride[0]
            check_layer(convolution, nn.Conv2d(channels, filters, kernel_size, stride, convolution.padding, device="meta"))
            if isinstance(convolution.padding, str) or (norm and norm.num_groups != 1):
                raise UnsupportedPolicyError(f"there is no Numba kernel for {convolution} and {norm}")
            top, left = convolution.padding
            height = height + 2 * top
            width = width + 2 * left
            rows = (height - kernel_size) // stride + 1
            columns = (width - kernel_size) // stride + 1
            normalized = start + round_up_to_cache_line(height * width * channels)
            inverse_std = normalized + rows * columns * filters  # holds 1 / standard deviation
            addresses = []
            for layer in (convolution, norm):
                for tensor in (layer.weight, layer.bias) if layer else ():
                    addresses += [self._get_address(tensor), self._get_address(gradients.claim(tensor))]
            norm_fields = [norm.eps] if norm else [0] * 5
            offsets: np.ndarray = 4 * np.arange(channels * height * width)
            if stages:
                offsets = offsets.reshape(height, width, channels).transpose(2, 0, 1)
                stages[-1]["outputs"] = start + (top * width + left) * channels
                stages[-1]["pitch"] = width * channels
            offsets = offsets.reshape(channels, height, width)
            patches = offsets[0, ::stride, ::stride][:rows, :columns].ravel()
            cells = offsets[:, :kernel_size, :kernel_size].ravel()
            tables.append((patches, cells, 4 * filters * np.arange(max(len(patches), len(cells))), 4 * np.arange(filters)))
            shapes = (channels, height, width, top, left, kernel_size, rows, columns, filters)
            outputs = round_up_to_cache_line(inverse_std + 1)
            activation_offsets = start, normalized, inverse_std, outputs, columns * filters
            stages.append(np.array((*shapes, *activation_offsets, *addresses, *norm_fields), STAGE))
            channels = filters
            height = rows
            width = columns
            start = outputs
        self._stages = np.array(stages, STAGE)
        max_length = max(len(table) for stage_tables in tables for table in stage_tables)
        self._tables = np.array([[np.resize(table, max_length) for table in stage_tables] for stage_tables in tables], np.intp)
        self.n_rows = self.n_features = channels * height * width
        self._n_activations = round_up_to_cache_line(start + self.n_features)
        self._training_activations = self._make_activations(0)

    def _make_activations(self, n_images: int) -> np.ndarray:
        activations = allocate_aligned(n_images, self._n_activations)
        activations.fill(0)  # the padding, which nothing writes to
        return activations

    def forward(self, observations: np.ndarray, workspace: np.ndarray, training: bool = False) -> None:
        images = self._scaler.to_channels_first(observations)
        block = self._scaler.block
        images = np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
        if block != (1, 1):
            images = _sum_blocks(images, block[0], tuple(range(block[1])), self._shift.shape)
        if training and len(self._training_activations) != len(images):
            self._training_activations = self._make_activations(len(images))
        activations = self._training_activations if training else self._make_activations(1)
        scaling = self._pixel_scale, self._shift, self._scale
        _forward(images, *scaling, self._stages, self._tables, self._is_nature, activations, workspace)

    def backward(self, workspace: np.ndarray, gradients: np.ndarray) -> list:
        _backward(self._stages, self._tables, self._is_nature, self._training_activations, gradients)
        return []


def _list_stages(extractor: Any) -> list[tuple[Any, Any]]:
    """Return each convolution with its GroupNorm, or with None in the Nature network."""
    if type(extractor.cnn) is not nn.Sequential or type(extractor.linear) is not nn.Sequential:
        raise UnsupportedPolicyError(f"`cnn` or `linear` of {type(extractor).__name__} is not an nn.Sequential")
    layers = list(extractor.cnn)
    has_norms = type(extractor) is SmallCNN
    stage_types = [nn.Conv2d, nn.GroupNorm, nn.ReLU] if has_norms else [nn.Conv2d, nn.ReLU]
    n_stages = len(layers) // len(stage_types)
    if not n_stages or list(map(type, layers)) != stage_types * n_stages + ([] if has_norms else [nn.Flatten]):
        raise UnsupportedPolicyError(f"the layers of {type(extractor).__name__} have been modified")
    starts = range(0, n_stages * len(stage_types), len(stage_types))
    return [(layers[start], layers[start + 1] if has_norms else None) for start in starts]


@kernel
def _sum_blocks(images: np.ndarray, block_height: int, block_columns: tuple, shape: tuple) -> np.ndarray:
    """The length of a tuple is a compile-time constant, which lets the horizontal sums be vectorized."""
    channels, height, width = shape
    block_width = len(block_columns)
    sums = np.empty((len(images), channels, height, width), np.float32)
    row_sums = np.empty((height, width * block_width), np.float32)
    for item in range(len(images)):
        for channel in range(channels):
            row_sums.fill(0)
            for y in range(images.shape[2]):
                row = np.uintp(y // block_height)
                for x in range(images.shape[3]):
                    row_sums[row, x] += images[item, channel, y, x]
            cells = row_sums.reshape(-1)
            plane = sums[item, channel].reshape(-1)
            for index in range(len(plane)):
                total = ZERO
                for column in range(block_width):
                    total += cells[np.uintp(index * block_width + column)]
                plane[index] = total
    return sums


@kernel
def _forward(
    images: np.ndarray,
    pixel_scale: np.float32,
    shift: np.ndarray,
    scale: np.ndarray,
    stages: np.ndarray,
    tables: np.ndarray,
    flattens_by_channel: bool,
    activations: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """``activations`` has a row for each image, or one for all."""
    weights = [allocate_scratch(_get_patch_size(stage), stage.filters) for stage in stages]
    vectors = [_repeat_vectors(stage) for stage in stages]
    last_stage = stages[-1]
    for index, stage in enumerate(stages):
        copy_matrix(view_floats(stage.weight, (stage.filters, _get_patch_size(stage))).T, weights[index])
    features = allocate_scratch(len(images), last_stage.rows * last_stage.pitch)
    for item in range(len(images)):
        base_address = get_address(activations[min(item, len(activations) - 1)])
        _standardize(stages[0], images[item], pixel_scale, shift, scale, base_address)
        for index, stage in enumerate(stages):
            patches, cells, rows, _ = _get_offset_tables(stage, tables[index])
            multiply_indexed(
                base_address + 4 * stage.inputs,
                patches,
                cells,
                weights[index],
                base_address + 4 * stage.normalized,
                rows,
                False,
            )
            if stage.gain:
                _group_norm_forward(stage, vectors[index], base_address)
            else:
                _relu_forward(stage, vectors[index], base_address)
        outputs = view_floats(
            base_address + 4 * last_stage.outputs, (last_stage.rows * last_stage.columns, last_stage.filters)
        )
        if flattens_by_channel:
            copy_matrix(outputs.T, view_floats(get_address(features[item]), outputs.shape[::-1]))
        else:
            _copy_floats(get_address(outputs), get_address(features[item]), outputs.size)
    copy_matrix(features.T, workspace)


@kernel
def _backward(
    stages: np.ndarray, tables: np.ndarray, flattens_by_channel: bool, activations: np.ndarray, gradients: np.ndarray
) -> None:
    weights = [_reorder_weight_by_patch_row(stage) for stage in stages]
    vectors = [_repeat_vectors(stage) for stage in stages]
    weight_sums = [allocate_scratch(_get_patch_size(stage), stage.filters) for stage in stages]
    vector_sums = [allocate_scratch(3, stage.columns * stage.filters) for stage in stages]
    last_stage = stages[-1]
    for index in range(len(stages)):
        weight_sums[index].fill(0)
        vector_sums[index].fill(0)
    features = allocate_scratch(len(activations), last_stage.rows * last_stage.pitch)
    activation_gradients = allocate_scratch(1, activations.shape[1])
    copy_matrix(gradients[: features.shape[1]].T, features)
    for item in range(len(activations)):
        base_address = get_address(activations[item])
        gradient_address = get_address(activation_gradients)
        outputs = view_floats(
            gradient_address + 4 * last_stage.outputs, (last_stage.rows * last_stage.columns, last_stage.filters)
        )
        if flattens_by_channel:
            copy_matrix(view_floats(get_address(features[item]), outputs.shape[::-1]).T, outputs)
        else:
            _copy_floats(get_address(features[item]), get_address(outputs), outputs.size)
        for index in range(len(stages) - 1, -1, -1):
            stage = stages[index]
            patches, cells, rows, columns = _get_offset_tables(stage, tables[index])
            if stage.gain:
                _group_norm_backward(stage, vectors[index], base_address, gradient_address, vector_sums[index])
            else:
                _relu_backward(stage, base_address, gradient_address, vector_sums[index])
            gradient = view_floats(gradient_address + 4 * stage.normalized, (len(patches), stage.filters))
            multiply_indexed(
                base_address + 4 * stage.inputs, cells, patches, gradient, get_address(weight_sums[index]), rows, True
            )
            if index:
                view_floats(gradient_address + 4 * stage.inputs, stage.normalized - stage.inputs).fill(0)
                for y in range(stage.kernel_size):
                    start = gradient_address + 4 * (stage.inputs + y * stage.width * stage.channels)
                    weight = weights[index][y * stage.filters : (y + 1) * stage.filters]
                    multiply_indexed(get_address(gradient), rows[: len(patches)], columns, weight, start, patches, True)
    for index, stage in enumerate(stages):
        copy_matrix(weight_sums[index].T, view_floats(stage.weight_gradient, (stage.filters, _get_patch_size(stage))))
        for vector, address in enumerate((stage.bias_gradient, stage.gain_gradient, stage.offset_gradient)):
            totals = view_floats(address, stage.filters if address else 0)
            sums = vector_sums[index]
            totals.fill(0)
            for column in range(stage.columns):
                for filter_index in range(len(totals)):
                    totals[filter_index] += sums[vector, column * stage.filters + filter_index]


@subroutine
def _copy_floats(source: int, destination: int, count: int) -> None:
    values = view_floats(source, count)
    destination_values = view_floats(destination, count)
    for index in range(count):
        destination_values[index] = values[index]


@subroutine
def _get_patch_size(stage: Stage) -> int:
    return stage.channels * stage.kernel_size * stage.kernel_size


@subroutine
def _get_offset_tables(stage: Stage, tables: np.ndarray) -> tuple:
    patches = tables[_PATCHES][: stage.rows * stage.columns]
    cells = tables[_CELLS][: _get_patch_size(stage)]
    return patches, cells, tables[_ROWS], tables[_COLUMNS][: stage.filters]


@subroutine
def _reorder_weight_by_patch_row(stage: Stage) -> np.ndarray:
    """The weight as (y and filter, x and channel), since the cells in a row of a patch are adjacent."""
    kernel_size = stage.kernel_size
    filters = stage.filters
    channels = stage.channels
    weight = view_floats(stage.weight, (filters, channels, kernel_size, kernel_size))
    rows = allocate_scratch(kernel_size * filters, kernel_size * channels)
    for filter_index in range(filters):
        for y in range(kernel_size):
            for x in range(kernel_size):
                for channel in range(channels):
                    rows[np.uintp(y * filters + filter_index), np.uintp(x * channels + channel)] = weight[
                        filter_index, channel, y, x
                    ]
    return rows


@subroutine
def _repeat_vectors(stage: Stage) -> np.ndarray:
    """The bias, gain and offset for a complete row of the outputs. A loop over the filters is too short to vectorize."""
    repeated = allocate_scratch(3, stage.columns * stage.filters)
    for vector, address in enumerate((stage.bias, stage.gain, stage.offset)):
        values = view_floats(address, stage.filters)
        for column in range(stage.columns if address else 0):
            for filter_index in range(stage.filters):
                repeated[vector, np.uintp(column * stage.filters + filter_index)] = values[filter_index]
    return repeated


@subroutine
def _standardize(
    stage: Stage, image: np.ndarray, pixel_scale: np.float32, shift: np.ndarray, scale: np.ndarray, base_address: int
) -> None:
    channels, height, width = shift.shape
    n_runs, length = (height, width) if stage.left else (1, height * width)
    values = image.reshape(channels, n_runs, length)
    shifts = shift.reshape(channels, n_runs, length)
    for channel in range(channels):
        channel_scale = scale[channel, 0, 0]
        for run in range(n_runs):
            pixels = view_floats(
                base_address + 4 * ((channel * stage.height + stage.top + run) * stage.width + stage.left), length
            )
            for index in range(length):
                pixels[index] = (
                    np.float32(values[channel, run, index]) * pixel_scale - shifts[channel, run, index]
                ) * channel_scale


@subroutine
def _get_activation_views(stage: Stage, base_address: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the convolution's outputs by row and flattened, and the stage's outputs by row."""
    start = base_address + 4 * stage.normalized
    length = stage.columns * stage.filters
    outputs = view_floats(base_address + 4 * stage.outputs, (stage.rows, stage.pitch))
    return view_floats(start, (stage.rows, length)), view_floats(start, stage.rows * length), outputs


@subroutine
def _relu_forward(stage: Stage, vectors: np.ndarray, base_address: int) -> None:
    values, _, outputs = _get_activation_views(stage, base_address)
    for row in range(len(values)):
        for index in range(values.shape[1]):
            value = values[row, index] + vectors[_BIAS, index]
            outputs[row, index] = ZERO if value < 0 else value


@subroutine
def _relu_backward(stage: Stage, base_address: int, gradient_address: int, sums: np.ndarray) -> None:
    outputs = _get_activation_views(stage, base_address)[2]
    gradient, _, output_gradient = _get_activation_views(stage, gradient_address)
    for row in range(len(gradient)):
        for index in range(gradient.shape[1]):
            value = output_gradient[row, index]
            value = gradient[row, index] = value if outputs[row, index] > 0 else ZERO
            sums[_BIAS, index] += value


@subroutine
def _group_norm_forward(stage: Stage, vectors: np.ndarray, base_address: int) -> None:
    """Add the bias to the convolution's outputs, normalize them in place, and fill the stage's outputs."""
    values, flat, outputs = _get_activation_views(stage, base_address)
    mean = sum_of_squares = ZERO
    for row in range(len(values)):
        for index in range(values.shape[1]):
            values[row, index] += vectors[_BIAS, index]
    for index in range(len(flat)):
        mean += flat[index]
    mean /= np.float32(len(flat))
    for index in range(len(flat)):
        sum_of_squares += (flat[index] - mean) * (flat[index] - mean)
    inverse_std = view_floats(base_address + 4 * stage.inverse_std, 1)[0] = np.float32(
        1 / np.sqrt(sum_of_squares / len(flat) + stage.eps)
    )
    for row in range(len(values)):
        for index in range(values.shape[1]):
            value = values[row, index] = (values[row, index] - mean) * inverse_std
            value = value * vectors[_GAIN, index] + vectors[_OFFSET, index]
            outputs[row, index] = ZERO if value < 0 else value


@subroutine
def _group_norm_backward(
    stage: Stage, vectors: np.ndarray, base_address: int, gradient_address: int, sums: np.ndarray
) -> None:
    """Backpropagate to the convolution's outputs, and add the bias, gain and offset gradients to ``sums``."""
    normalized, flat_normalized, outputs = _get_activation_views(stage, base_address)
    gradient, flat, output_gradient = _get_activation_views(stage, gradient_address)
    for row in range(len(gradient)):
        for index in range(gradient.shape[1]):
            value = output_gradient[row, index]
            value = value if outputs[row, index] > 0 else ZERO
            sums[_OFFSET, index] += value
            sums[_GAIN, index] += value * normalized[row, index]
            gradient[row, index] = value * vectors[_GAIN, index]
    mean = projection = ZERO
    for index in range(len(flat)):
        mean += flat[index]
        projection += flat[index] * flat_normalized[index]
    mean = mean / np.float32(len(flat))
    projection = projection / np.float32(len(flat))
    inverse_std = view_floats(base_address + 4 * stage.inverse_std, 1)[0]
    for row in range(len(gradient)):
        for index in range(gradient.shape[1]):
            value = gradient[row, index] = (gradient[row, index] - mean - normalized[row, index] * projection) * inverse_std
            sums[_BIAS, index] += value
