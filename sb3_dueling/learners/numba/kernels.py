"""
A complete forward or backward pass in one Numba call, which iterates over a table of layers.

All activations are stored in one (rows, batch) workspace, a row for each unit, and their gradients in a second one.
Every inner loop then runs along the batch, in SIMD lanes, whatever a layer's width.
"""

import math

import numpy as np
from numba import carray, float32, from_dtype

from sb3_dueling import td
from sb3_dueling.jit import as_pointer, shared_kernel, subroutine
from sb3_dueling.learners.numba import equations  # noqa: F401
from sb3_dueling.learners.numba.matmul import copy_matrix, matmul
from sb3_dueling.learners.numba.memory import get_address, view_floats
from sb3_dueling.networks.scaling import NO_LIMIT

LINEAR, LOOKUP, LAYER_NORM, STANDARDIZE, DUELING, QUANTILE_MEAN, TANH, ELU, SILU = range(9)

LAYER = np.dtype(
    [
        ("kind", np.intp),
        *((name, np.intp) for name in ("input_start", "n_inputs", "output_start", "n_outputs")),  # rows of the workspace
        *((name, np.intp) for name in ("weight", "bias", "weight_gradient", "bias_gradient")),  # addresses
        *((name, np.intp) for name in ("limit", "tail_gain")),  # addresses, of a standardizer
        *((name, np.intp) for name in ("value_row", "mode")),  # of the dueling head: the row of V, and how A is centered
        ("spans", np.intp),  # of a lookup: the address of each input's first column and number of categories
        ("slope", np.float32),  # of a leaky ReLU fused into the layer: 0 is ReLU, and 1 is no activation
        ("eps", np.float32),
        ("needs_input_gradient", np.bool_),
        ("accumulates_gradient", np.bool_),  # whether the input gradient is added to the other stream's
    ],
    align=True,
)
LAYER_TABLE = from_dtype(LAYER)[::1]
ZERO = np.float32(0)
ONE = np.float32(1)


@subroutine
def get_layer_views(layer: np.record, base_address: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = view_floats(base_address + 4 * layer.input_start * batch_size, (layer.n_inputs, batch_size))
    return inputs, view_floats(base_address + 4 * layer.output_start * batch_size, (layer.n_outputs, batch_size))


@subroutine
def _linear_forward(layer: np.record, inputs: np.ndarray, outputs: np.ndarray) -> None:
    weight = view_floats(layer.weight, (len(outputs), len(inputs)))
    bias = view_floats(layer.bias, len(outputs))
    slope = layer.slope
    if inputs.shape[1] == 1:  # one observation: run along the features instead
        features = view_floats(get_address(inputs), len(inputs))
        for unit in range(len(outputs)):
            total = bias[unit]
            for feature in range(len(features)):
                total += weight[unit, feature] * features[feature]
            outputs[unit, 0] = total if total > 0 else total * slope
        return
    matmul(weight, inputs, outputs, False)
    for unit in range(len(outputs)):
        offset = bias[unit]
        for item in range(outputs.shape[1]):
            value = outputs[unit, item] + offset
            outputs[unit, item] = value if value > 0 else value * slope


@subroutine
def _linear_backward(layer: np.record, inputs: np.ndarray, gradient: np.ndarray, input_gradient: np.ndarray) -> None:
    shape = (len(gradient), len(inputs))
    matmul(gradient, inputs.T, view_floats(layer.weight_gradient, shape), False)
    if layer.needs_input_gradient:
        matmul(view_floats(layer.weight, shape).T, gradient, input_gradient, layer.accumulates_gradient)


@subroutine
def _lookup_forward(layer: np.record, inputs: np.ndarray, outputs: np.ndarray) -> None:
    width = len(outputs)
    slope = layer.slope
    bias = view_floats(layer.bias, width)
    totals = np.empty(width, np.float32)
    for item in range(inputs.shape[1]):
        totals.fill(0)
        for index in range(len(inputs)):
            offset, factor = _locate_column(layer, index, inputs[index, item])
            if factor:
                weights = view_floats(layer.weight + offset, width)
                for unit in range(width):
                    totals[unit] += factor * weights[unit]
        for unit in range(width):
            value = totals[unit] + bias[unit]
            outputs[unit, item] = value if value > 0 else value * slope


@subroutine
def _lookup_backward(layer: np.record, inputs: np.ndarray, gradient: np.ndarray, input_gradient: np.ndarray) -> None:
    """Adds to the gradient of the columns that were read. ``LazyColumns`` has cleared it."""
    width = len(gradient)
    output_gradient = np.empty(width, np.float32)
    for item in range(inputs.shape[1]):
        for unit in range(width):
            output_gradient[unit] = gradient[unit, item]
        for index in range(len(inputs)):
            offset, factor = _locate_column(layer, index, inputs[index, item])
            if factor:
                weight_gradient = view_floats(layer.weight_gradient + offset, width)
                for unit in range(width):
                    weight_gradient[unit] += factor * output_gradient[unit]
            if layer.needs_input_gradient:
                weights = view_floats(layer.weight + offset, width)
                total = ZERO
                for unit in range(width):
                    total += weights[unit] * output_gradient[unit]
                input_gradient[index, item] = total + (input_gradient[index, item] if layer.accumulates_gradient else ZERO)


@subroutine
def _locate_column(layer: np.record, index: int, value: np.float32) -> tuple[int, np.float32]:
    """The offset in bytes of the column that an input reads, and the column's coefficient."""
    span = carray(as_pointer(layer.spans + 8 * index), 2, np.int32)  # type: ignore[call-arg]
    if not span[1]:
        return 4 * layer.n_outputs * span[0], value
    if not 0 <= value < span[1]:
        raise ValueError("An observation's category index is outside of its space: it must be in [0, category count).")
    return 4 * layer.n_outputs * (span[0] + np.intp(value)), ONE


@subroutine
def _layer_norm_forward(layer: np.record, inputs: np.ndarray, outputs: np.ndarray, inverse_stds: np.ndarray) -> None:
    """Normalize ``inputs`` in place and store 1 / standard deviation in ``inverse_stds``, for the backward pass."""
    width, batch_size = inputs.shape
    weight = view_floats(layer.weight, width)
    bias = view_floats(layer.bias, width)
    slope = layer.slope
    inverse_width = np.float32(1 / width)
    means = np.empty(batch_size, np.float32)
    for item in range(batch_size):
        means[item] = inverse_stds[item] = 0
    for unit in range(width):
        for item in range(batch_size):
            means[item] += inputs[unit, item]
    for unit in range(width):
        for item in range(batch_size):
            inputs[unit, item] -= means[item] * inverse_width
            inverse_stds[item] += inputs[unit, item] * inputs[unit, item]
    for item in range(batch_size):
        inverse_stds[item] = ONE / np.sqrt(inverse_stds[item] * inverse_width + layer.eps)
    for unit in range(width):
        gain = weight[unit]
        offset = bias[unit]
        for item in range(batch_size):
            inputs[unit, item] *= inverse_stds[item]
            value = inputs[unit, item] * gain + offset
            outputs[unit, item] = value if value > 0 else value * slope


@subroutine
def _layer_norm_backward(
    layer: np.record, normalized: np.ndarray, inverse_stds: np.ndarray, gradient: np.ndarray, input_gradient: np.ndarray
) -> None:
    width, batch_size = gradient.shape
    weight = view_floats(layer.weight, width)
    weight_gradient = view_floats(layer.weight_gradient, width)
    inverse_width = np.float32(1 / width)
    sums = np.empty(batch_size, np.float32)
    projections = np.empty(batch_size, np.float32)
    for item in range(batch_size):
        sums[item] = projections[item] = 0
    for unit in range(width):
        gain = weight[unit]
        total = ZERO
        for item in range(batch_size):
            total += gradient[unit, item] * normalized[unit, item]
        weight_gradient[unit] = total
        for item in range(batch_size):
            sums[item] += gradient[unit, item] * gain
            projections[item] += gradient[unit, item] * gain * normalized[unit, item]
    for unit in range(width):
        gain = weight[unit]
        for item in range(batch_size):
            correction = (sums[item] + normalized[unit, item] * projections[item]) * inverse_width
            input_gradient[unit, item] = (gradient[unit, item] * gain - correction) * inverse_stds[item]


@subroutine
def _dueling_forward(mode: int, values: np.ndarray, advantages: np.ndarray, outputs: np.ndarray) -> None:
    baselines = np.empty(len(values), np.float32)
    for item in range(len(values)):
        baselines[item] = td.compute_advantage_baseline(advantages[:, item], mode)
    for action in range(len(outputs)):
        for item in range(len(values)):
            outputs[action, item] = td.compute_dueling_sum(values[item], advantages[action, item], baselines[item])


@subroutine
def _dueling_backward(
    mode: int, advantages: np.ndarray, gradient: np.ndarray, value_gradient: np.ndarray, advantage_gradient: np.ndarray
) -> None:
    n_actions, batch_size = gradient.shape
    baseline_weight = np.float32(1 / n_actions if mode == td.MEAN else 0)
    for item in range(batch_size):
        value_gradient[item] = td.sum_over_actions(gradient[:, item])
    for action in range(n_actions):
        for item in range(batch_size):
            advantage_gradient[action, item] = gradient[action, item] - baseline_weight * value_gradient[item]
    if mode == td.MAX:
        for item in range(batch_size):
            advantage_gradient[td.select_greedy_actions(advantages[:, item], None), item] -= value_gradient[item]


@subroutine
def _quantile_mean_forward(inputs: np.ndarray, outputs: np.ndarray) -> None:
    weight = np.float32(len(outputs) / len(inputs))
    for row in range(len(inputs)):
        unit = row % len(outputs)
        for item in range(inputs.shape[1]):
            outputs[unit, item] = weight * inputs[row, item] + (outputs[unit, item] if row > unit else ZERO)


@subroutine
def _quantile_mean_backward(gradient: np.ndarray, input_gradient: np.ndarray) -> None:
    """Adds to the gradient of the quantile loss."""
    weight = np.float32(len(gradient) / len(input_gradient))
    for row in range(len(input_gradient)):
        unit = row % len(gradient)
        for item in range(gradient.shape[1]):
            input_gradient[row, item] += weight * gradient[unit, item]


@subroutine
def _apply_activation(kind: int, inputs: np.ndarray, outputs: np.ndarray, derivatives: np.ndarray) -> None:
    for index in range(len(inputs)):
        value = inputs[index]
        negative_exp = _compute_negative_exp(abs(value))
        if kind == TANH:
            output = np.copysign((ONE - negative_exp * negative_exp) / (ONE + negative_exp * negative_exp), value)
            derivative = ONE - output * output
        elif kind == ELU:
            output = value if value > 0 else negative_exp - ONE
            derivative = ONE if value > 0 else negative_exp
        else:
            gate = (ONE if value > 0 else negative_exp) / (ONE + negative_exp)
            output = value * gate
            derivative = gate * (ONE + value * (ONE - gate))
        outputs[index] = output if value == value else value
        derivatives[index] = derivative


@subroutine
def _compute_negative_exp(magnitude: np.float32) -> np.float32:
    """Return exp(-magnitude) as a power of two times a Taylor series. A call to exp() would prevent vectorization."""
    exponent = (magnitude if magnitude < np.float32(40) else np.float32(40)) * np.float32(1 / math.log(2))
    rounded_exponent = np.floor(exponent + np.float32(0.5))
    remainder = (rounded_exponent - exponent) * np.float32(math.log(2))
    series = ONE
    for order in range(6, 0, -1):
        series = ONE + series * remainder * np.float32(1 / order)
    return series * np.int32((127 - np.int32(rounded_exponent)) << 23).view(np.float32)


@shared_kernel(LAYER_TABLE, float32[:, ::1])
def forward(layers: np.ndarray, workspace: np.ndarray) -> None:
    """Fill ``workspace``, starting from the features in its first rows."""
    base_address = get_address(workspace)
    batch_size = workspace.shape[1]
    for layer in layers:
        inputs, outputs = get_layer_views(layer, base_address, batch_size)
        if layer.kind == LINEAR:
            _linear_forward(layer, inputs, outputs)
        elif layer.kind == LOOKUP:
            _lookup_forward(layer, inputs, outputs)
        elif layer.kind == LAYER_NORM:
            _layer_norm_forward(layer, inputs, outputs, workspace[layer.output_start + layer.n_outputs])
        elif layer.kind == STANDARDIZE:
            shift = view_floats(layer.bias, len(inputs))
            scale = view_floats(layer.weight, len(inputs))
            tail_gain = view_floats(layer.tail_gain, len(inputs))
            for unit, limit in enumerate(view_floats(layer.limit, len(inputs))):
                n_compressed = 0
                for item in range(batch_size):
                    outputs[unit, item] = (inputs[unit, item] - shift[unit]) * scale[unit]
                    n_compressed += abs(outputs[unit, item]) > limit
                for item in range(batch_size if n_compressed else 0):  # a separate loop, as log1p is not vectorized
                    excess = abs(outputs[unit, item]) - limit
                    if excess > 0:
                        tail = tail_gain[unit] * math.log1p(min(excess, NO_LIMIT))
                        outputs[unit, item] = math.copysign(limit + tail, outputs[unit, item])
        elif layer.kind == DUELING:
            _dueling_forward(layer.mode, workspace[layer.value_row], inputs, outputs)
        elif layer.kind == QUANTILE_MEAN:
            _quantile_mean_forward(inputs, outputs)
        else:
            derivatives = view_floats(base_address + 4 * (layer.output_start + layer.n_outputs) * batch_size, inputs.size)
            _apply_activation(
                layer.kind,
                view_floats(base_address + 4 * layer.input_start * batch_size, inputs.size),
                view_floats(get_address(outputs), inputs.size),
                derivatives,
            )


@shared_kernel(LAYER_TABLE, float32[:, ::1], float32[:, ::1])
def backward(layers: np.ndarray, workspace: np.ndarray, gradients: np.ndarray) -> None:
    """Fill in the parameters' gradients, given ``workspace`` after a forward pass and its outputs' rows of ``gradients``."""
    batch_size = workspace.shape[1]
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        inputs, outputs = get_layer_views(layer, get_address(workspace), batch_size)
        input_gradient, gradient = get_layer_views(layer, get_address(gradients), batch_size)
        if layer.kind <= LAYER_NORM:
            bias_gradient = view_floats(layer.bias_gradient, len(outputs))
            slope = layer.slope
            for unit in range(len(outputs)):
                total = ZERO
                for item in range(outputs.shape[1]):
                    gradient[unit, item] *= ONE if outputs[unit, item] > 0 else slope
                    total += gradient[unit, item]
                bias_gradient[unit] = total
        if layer.kind == LINEAR:
            _linear_backward(layer, inputs, gradient, input_gradient)
        elif layer.kind == LOOKUP:
            _lookup_backward(layer, inputs, gradient, input_gradient)
        elif layer.kind == LAYER_NORM:
            _layer_norm_backward(layer, inputs, workspace[layer.output_start + layer.n_outputs], gradient, input_gradient)
        elif layer.kind == DUELING:
            _dueling_backward(layer.mode, inputs, gradient, gradients[layer.value_row], input_gradient)
        elif layer.kind == QUANTILE_MEAN:
            _quantile_mean_backward(gradient, input_gradient)
        elif layer.kind == STANDARDIZE and layer.needs_input_gradient:  # to a CNN, whose features pass unchanged
            copy_matrix(gradient, input_gradient)
        elif layer.kind >= TANH:
            derivatives = workspace[layer.output_start + layer.n_outputs :]
            for unit in range(len(outputs)):
                for item in range(batch_size):
                    input_gradient[unit, item] = gradient[unit, item] * derivatives[unit, item]
