"""The gradient of a batch's loss in one Numba call: the forward passes, the objective and the backward pass."""

from typing import NamedTuple

import numpy as np
import torch as th
from numba import boolean, float32, from_dtype, int64, types

from sb3_dueling import td
from sb3_dueling.batch import HostBatch
from sb3_dueling.jit import shared_kernel, subroutine
from sb3_dueling.learners.base import StepSettings, UnsupportedPolicyError
from sb3_dueling.learners.numba import kernels, quantile_loss
from sb3_dueling.learners.numba.compiled_network import CompiledNetwork
from sb3_dueling.learners.numba.memory import (
    AddressRegistry,
    allocate_aligned,
    get_address,
    round_up_to_cache_line,
    view_floats,
)
from sb3_dueling.policies import DuelingDQNPolicy

BatchMeans = tuple[float, float, float, float]  # of Q(s, a), its square, the absolute TD error and the loss
TRAINING, SELECTION, EVALUATION, GRADIENTS = range(4)  # the workspaces
NO_CQL_WEIGHTS = np.zeros(0, np.float32)
_NETWORK_SCALARS = ("reward_scale", "value_offset", "curvature", "gap_gain", "max_gap_increase")
OBJECTIVE = np.dtype(
    [
        *((name, np.intp) for name in _NETWORK_SCALARS),  # addresses
        ("loss_index", np.intp),
        ("advantage_learning", np.float64),
        ("sample_weight", np.float64),  # of each transition in the means, 1 / the size of the full batch
    ]
)


class BackpropPlan(NamedTuple):
    """The arguments of ``compute_gradients`` that do not change from batch to batch."""

    training_layers: np.ndarray
    selection_layers: np.ndarray  # empty if the evaluating network selects the next action too
    evaluation_layers: np.ndarray
    training_quantile_layers: np.ndarray  # empty without a quantile head
    evaluation_quantile_layers: np.ndarray
    workspaces: np.ndarray  # (4, rows, batch)
    objective: np.ndarray  # one ``OBJECTIVE``
    branch_offsets: np.ndarray


_PLAN_TYPE = types.NamedTuple(
    [*[kernels.LAYER_TABLE] * 5, float32[:, :, ::1], from_dtype(OBJECTIVE)[::1], int64[::1]], BackpropPlan
)


class Backprop:
    """Both compiled networks, and the workspaces that one thread needs to fill ``online.gradients``."""

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        self.online = CompiledNetwork(policy.q_net)
        self.target = CompiledNetwork(policy.q_net_target)
        if policy.q_net.n_quantiles != policy.q_net_target.n_quantiles:
            raise UnsupportedPolicyError("q_net and q_net_target have different numbers of quantiles")
        self.reward_scale = policy.q_net.reward_scale.numpy()
        self.value_offset = policy.q_net.value_offset.numpy()
        self.unused_parameters: list[th.Tensor] = []  # parameters that the last backward pass left without a gradient
        self.all_legal = np.ones((1, policy.action_encoding.n_outputs), np.bool_)
        self._get_address = AddressRegistry()
        self._scalar_addresses = [self._get_address(getattr(policy.q_net, name)) for name in _NETWORK_SCALARS]
        self._plan_key: tuple = ()

    def get_plan(self, batch_size: int, settings: StepSettings, sample_weight: float) -> BackpropPlan:
        if (key := (batch_size, settings, sample_weight)) != self._plan_key:
            online = self.online
            self._evaluator = online if settings.td_target == "online" else self.target
            selection_layers = online.score_table if settings.td_target == "double" else online.table[:0]
            workspaces = allocate_aligned(4, round_up_to_cache_line(max(online.n_rows, self.target.n_rows)), batch_size)
            options = list(td.LOSSES).index(settings.loss), settings.advantage_learning, sample_weight
            objective = np.array([(*self._scalar_addresses, *options)], OBJECTIVE)
            tables = (
                online.table,
                selection_layers,
                self._evaluator.table,
                online.quantile_table,
                self._evaluator.quantile_table,
            )
            self._plan = BackpropPlan(*tables, workspaces, objective, online.branch_offsets)
            self._workspaces = list(workspaces)
            self._plan_key = key
        return self._plan

    def compute_gradients(
        self, batch: HostBatch, settings: StepSettings, sample_weight: float, errors_and_gaps: np.ndarray
    ) -> BatchMeans:
        """:param errors_and_gaps: Output array for the TD errors and the action gaps, (2, batch)"""
        batch_size = len(batch.actions)
        plan = self.get_plan(batch_size, settings, sample_weight)
        workspaces = self._workspaces
        extractor = self.online.extractor
        self._evaluator.extractor.forward(batch.next_observations, workspaces[EVALUATION])
        if settings.td_target == "double":
            extractor.forward(batch.next_observations, workspaces[SELECTION])
        extractor.forward(batch.observations, workspaces[TRAINING], training=True)
        means = compute_gradients(
            plan,
            batch.actions.reshape(batch_size, -1),
            batch.returns,
            batch.discounts,
            batch.weights,
            self.all_legal if batch.next_masks is None else batch.next_masks,
            self.all_legal if batch.masks is None else batch.masks,
            self.all_legal if batch.cql_masks is None else batch.cql_masks,
            NO_CQL_WEIGHTS if batch.cql_weights is None else batch.cql_weights,
            errors_and_gaps,
        )
        self.unused_parameters = extractor.backward(workspaces[TRAINING], workspaces[GRADIENTS])
        return means


@subroutine
def _get_outputs(layers: np.ndarray, workspace: np.ndarray) -> np.ndarray:
    return kernels.get_layer_views(layers[-1], get_address(workspace), workspace.shape[1])[1]


@subroutine
def _read_scalar(address: int) -> float:
    return float(np.float64(view_floats(address, 1)[0]))


@subroutine
def _narrow_action_gaps(outputs: np.ndarray, gain: float, max_widening: float, narrowed_outputs: np.ndarray) -> None:
    max_output = td.gather_action_values(outputs, td.select_greedy_actions(outputs, None))
    for action in range(len(outputs)):
        narrowed_outputs[action] = td.narrow_action_gaps(outputs[action], max_output, gain, max_widening)


@subroutine
def _add_cql_gradient(outputs: np.ndarray, cql_masks: np.ndarray, weight: float, gradient: np.ndarray) -> None:
    soft_max_all = td.compute_soft_maximum(outputs, None)
    soft_max_allowed = td.compute_soft_maximum(outputs, cql_masks)
    for action in range(len(outputs)):
        gradient[action] += weight * np.exp((outputs[action] - soft_max_all) / td.TEMPERATURE)
        if cql_masks[action]:
            gradient[action] -= weight * np.exp((outputs[action] - soft_max_allowed) / td.TEMPERATURE)


@shared_kernel(_PLAN_TYPE, int64[:, :], *[float32[:]] * 3, *[boolean[:, :]] * 3, float32[:], float32[:, :])
def compute_gradients(
    plan: BackpropPlan,
    actions: np.ndarray,
    returns: np.ndarray,
    discounts: np.ndarray,
    weights: np.ndarray,
    next_masks: np.ndarray,
    masks: np.ndarray,
    cql_masks: np.ndarray,
    cql_weights: np.ndarray,
    errors_and_gaps: np.ndarray,
) -> BatchMeans:
    """The workspaces hold the features. The other arrays are a ``Batch``'s, but a mask may have one row for all."""
    training_layers, selection_layers, evaluation_layers, quantile_layers, _, workspaces, objectives, branch_offsets = plan
    kernels.forward(selection_layers, workspaces[SELECTION])
    kernels.forward(evaluation_layers, workspaces[EVALUATION])
    kernels.forward(training_layers, workspaces[TRAINING])
    raw_outputs = _get_outputs(training_layers, workspaces[TRAINING])
    raw_next_outputs = _get_outputs(evaluation_layers, workspaces[EVALUATION])
    next_scores = _get_outputs(selection_layers, workspaces[SELECTION]) if len(selection_layers) else raw_next_outputs
    gradient = _get_outputs(training_layers, workspaces[GRADIENTS])

    options = objectives[0]
    reward_scale = _read_scalar(options.reward_scale)
    value_offset = _read_scalar(options.value_offset)
    curvature = _read_scalar(options.curvature)
    gap_gain = _read_scalar(options.gap_gain)
    max_widening = _read_scalar(options.max_gap_increase)
    sample_weight = options.sample_weight
    n_actions, batch_size = raw_outputs.shape
    n_branches = len(branch_offsets) - 1
    narrowed_outputs = np.empty(n_actions, np.float32)
    next_outputs = np.empty(n_actions, np.float32)
    has_valid_mask_count = len(next_masks) == batch_size or len(next_masks) == 1
    are_masks_valid = has_valid_mask_count and next_masks.shape[1] == masks.shape[1] == n_actions
    if not (
        len(returns) == len(discounts) == len(weights) == batch_size and are_masks_valid and actions.shape[1] == n_branches
    ):
        raise ValueError(
            "The actions, returns, discounts, weights and masks of the replay buffer's sample have inconsistent shapes."
        )
    gradient.fill(0)
    n_quantiles = 0
    for layer in quantile_layers:
        n_quantiles = layer.n_inputs // layer.n_outputs
        kernels.get_layer_views(layer, get_address(workspaces[GRADIENTS]), batch_size)[0].fill(0)
    deviations = np.empty((2, n_quantiles), np.float32)  # of the action taken, and of the next one
    branch_slopes = np.empty(n_branches, np.float64)
    q_mean = q_square_mean = error_mean = loss_mean = 0.0
    for item in range(batch_size):
        next_mask = next_masks[min(item, len(next_masks) - 1)]
        mask = masks[min(item, len(masks) - 1)]
        output_taken = q_taken = q_greedy = q_next = 0.0
        deviations.fill(0)
        for index in range(n_branches):
            branch = slice(branch_offsets[index], branch_offsets[index + 1])
            if not 0 <= actions[item, index] < branch.stop - branch.start:
                raise ValueError("The replay buffer holds an action that is not in the action space.")
            _narrow_action_gaps(raw_outputs[branch, item], gap_gain, max_widening, narrowed_outputs[branch])
            _narrow_action_gaps(raw_next_outputs[branch, item], gap_gain, max_widening, next_outputs[branch])
            values = td.gather_branch_values(
                outputs=narrowed_outputs[branch],
                next_scores=next_scores[branch, item],
                next_outputs=next_outputs[branch],
                actions=actions[item, index],
                masks=mask[branch],
                next_masks=next_mask[branch],
                curvature=curvature,
            )
            output_taken += values.output_taken / n_branches
            q_taken += values.q_taken / n_branches
            q_greedy += values.q_greedy / n_branches
            q_next += values.q_next / n_branches
            if n_quantiles:
                branch_slopes[index] = td.compute_expansion_slope(values.q_taken, curvature) / n_branches
                next_slope = td.compute_expansion_slope(values.q_next, curvature) / n_branches
                output = branch.start + actions[item, index]
                next_output = branch.start + td.select_greedy_actions(next_scores[branch, item], next_mask[branch])
                quantile_loss.add_deviations(
                    quantile_layers, workspaces[TRAINING], output, item, branch_slopes[index], deviations[0]
                )
                quantile_loss.add_deviations(
                    plan.evaluation_quantile_layers, workspaces[EVALUATION], next_output, item, next_slope, deviations[1]
                )
        objective = td.compute_objective(
            values=td.ActionValues(output_taken, q_taken, q_greedy, q_next),
            returns=td.subtract_value_offset(returns[item], discounts[item], value_offset) / reward_scale,
            discounts=discounts[item],
            weights=weights[item] * sample_weight,
            curvature=curvature,
            advantage_learning=options.advantage_learning,
            loss_index=options.loss_index,
        )
        loss_mean += objective.losses
        errors_and_gaps[0, item] = objective.output_errors
        errors_and_gaps[1, item] = objective.action_gaps
        if n_quantiles:
            slope = td.compute_expansion_slope(q_taken, curvature)
            weight = weights[item] * sample_weight
            loss_mean += weight * quantile_loss.compute_loss_and_derivatives(
                deviations[0], deviations[1], slope, discounts[item], objective.output_errors
            )
            for index in range(n_branches):
                output = branch_offsets[index] + actions[item, index]
                quantile_loss.add_deviation_gradient(
                    quantile_layers, workspaces[GRADIENTS], output, item, weight * branch_slopes[index] / slope, deviations[0]
                )
        for index in range(n_branches):
            branch = slice(branch_offsets[index], branch_offsets[index + 1])
            gradient[branch.start + actions[item, index], item] = objective.loss_derivatives / n_branches
            if len(cql_weights) and cql_weights[item]:
                weight = cql_weights[item] * sample_weight / n_branches
                loss_mean += weight * td.compute_cql_penalty(narrowed_outputs[branch], cql_masks[item, branch])
                _add_cql_gradient(narrowed_outputs[branch], cql_masks[item, branch], weight, gradient[branch, item])
        q_mean += q_taken * sample_weight
        q_square_mean += q_taken * q_taken * sample_weight
        error_mean += abs(objective.td_errors) * sample_weight
    kernels.backward(training_layers, workspaces[TRAINING], workspaces[GRADIENTS])
    return q_mean, q_square_mean, error_mean, loss_mean
