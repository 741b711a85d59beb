"""The gradient step in plain PyTorch: the reference that every other learner is tested against."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update

from sb3_dueling import quantiles, td
from sb3_dueling.batch import Batch, DeviceBatch, start_download, to_device, to_numpy
from sb3_dueling.learners.base import InferenceBackend, Learner, StepResult, StepSettings
from sb3_dueling.learners.guards import is_hooked
from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.spaces import CategoryValidator
from sb3_dueling.type_aliases import Observations

N_SCALAR_RESULTS = 7  # the fields of a StepResult after its two arrays


class EagerLearner(Learner):
    """:param bfloat16: Whether the networks run under bfloat16 autocast. Weights, Q and the loss stay float32."""

    name = "eager PyTorch"
    inference_backend: InferenceBackend | None = None  # a faster way to compute action scores, if there is one

    def __init__(self, policy: DuelingDQNPolicy, bfloat16: bool = False) -> None:
        super().__init__(policy)
        self.device = policy.device
        self.bfloat16 = bfloat16
        self.online = policy.q_net
        self.target = policy.q_net_target
        self.parameters = list(self.online.parameters())
        self.target_parameters = list(self.target.parameters())
        self._actions = policy.action_encoding
        self._branch_sizes = np.diff(self._actions.branch_offsets)
        self._category_validator = CategoryValidator(policy.observation_space)
        self._has_quantiles = bool(getattr(self.online, "n_quantiles", None))
        # A user's hook or forward() must see the complete forward pass.
        is_unmodified = type(self.online) is DuelingQNetwork and not is_hooked(self.online)
        self._score_actions = self.online.compute_action_scores if is_unmodified else self.online

    def step(self, batch: Batch, settings: StepSettings) -> Callable[[], StepResult]:
        self._validate_indices(batch)
        get_outputs = start_download(self.launch_step(batch, settings))
        return lambda: _unpack_result(get_outputs())

    def _validate_indices(self, batch: Batch) -> None:
        """On a GPU, an index out of range is a device-side assert, after which the process cannot use the GPU."""
        self._category_validator.validate(batch.observations)
        self._category_validator.validate(batch.next_observations)
        actions = to_numpy(batch.actions).reshape(len(batch.actions), -1)
        is_invalid = (actions < 0) | (actions >= self._branch_sizes)
        if is_invalid.any():
            raise ValueError(
                f"The replay buffer holds the action index {actions[is_invalid][0]}, "
                f"which is not in the action space {self.policy.action_space}."
            )

    def launch_step(self, batch: Batch, settings: StepSettings) -> th.Tensor:
        return self.run_step(to_device(batch, self.device), settings)

    def run_step(self, batch: DeviceBatch, settings: StepSettings) -> th.Tensor:
        """The complete step on tensors. It returns the fields of a ``StepResult`` in one vector, for a single transfer."""
        # Eval mode: the next observations must not update BatchNorm's statistics, nor select actions through Dropout.
        self.policy.set_training_mode(False)
        with th.no_grad(), self.autocast():
            evaluator = self.online if settings.td_target == "online" else self.target
            q_evaluate, next_deviations = self._compute_q_values_and_deviations(evaluator, batch.next_observations)
            q_select = self._score_actions(batch.next_observations) if settings.td_target == "double" else q_evaluate
        self.policy.set_training_mode(True)
        self.online.straight_through = True
        try:
            with self.autocast():
                q_values, deviations = self._compute_q_values_and_deviations(self.forward_online, batch.observations)
        finally:
            self.online.straight_through = False

        curvature = self.online.curvature
        actions = batch.actions.reshape(len(q_values), -1)
        outputs = td.compress_values(q_values, curvature)
        next_outputs = td.compress_values(q_evaluate, curvature)

        def gather_values(
            outputs: th.Tensor,
            scores: th.Tensor,
            next_outputs: th.Tensor,
            masks: th.Tensor | None,
            next_masks: th.Tensor | None,
            actions: th.Tensor,
        ) -> th.Tensor:
            return th.stack(td.gather_branch_values(outputs, scores, next_outputs, actions, masks, next_masks, curvature), 1)

        branch_values = self._actions.map_branches(
            gather_values, outputs, q_select, next_outputs, batch.masks, batch.next_masks, actions=actions
        )
        values = td.ActionValues(*branch_values.unflatten(1, (self._actions.n_branches, -1)).mean(1).unbind(1))
        units = [self.online.reward_scale, self.online.value_offset]
        objective = td.compute_objective(
            values=values,
            returns=td.subtract_value_offset(batch.returns, batch.discounts, self.online.value_offset) / units[0],
            discounts=batch.discounts,
            weights=batch.weights,
            curvature=curvature,
            advantage_learning=settings.advantage_learning,
            loss_index=list(td.LOSSES).index(settings.loss),
        )
        losses = objective.losses
        if deviations is not None and next_deviations is not None:
            next_actions = self._actions.select_greedy_actions(q_select, batch.next_masks)
            slopes = td.compute_expansion_slope(values.q_taken.detach(), curvature)[:, None]
            losses = losses + batch.weights * quantiles.compute_td_loss(
                deviations=quantiles.gather_actions(deviations, actions, self._actions.branch_offsets) / slopes,
                next_deviations=quantiles.gather_actions(next_deviations, next_actions, self._actions.branch_offsets) / slopes,
                discounts=batch.discounts,
                td_errors=objective.output_errors,
            )
        if batch.cql_masks is not None and batch.cql_weights is not None:
            penalties = self._actions.map_branches(td.compute_cql_penalty, outputs, batch.cql_masks)
            losses = losses + batch.cql_weights * penalties.mean(1)
        loss = losses.mean()
        gradient_norm = self.run_optimizer_step(loss, settings)
        with th.no_grad():
            means = [values.q_taken.mean(), values.q_taken.square().mean(), objective.td_errors.abs().mean(), loss]
            return th.cat([objective.output_errors, objective.action_gaps, th.stack([*means, gradient_norm, *units])])

    def _compute_q_values_and_deviations(
        self, network: Callable, observations: PyTorchObs
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """Return Q, (batch, actions), and any quantiles minus Q, (batch, quantiles, actions), in a ``StepResult``'s units."""
        values = network(observations, return_quantiles=True) if self._has_quantiles else network(observations).float()
        values = (values - self.online.value_offset) / self.online.reward_scale
        if not self._has_quantiles:
            return values, None
        q_values = values.mean(1)
        return q_values, values - q_values[:, None]

    def forward_online(self, observations: PyTorchObs, **kwargs: bool) -> th.Tensor:
        """The forward pass that gradients flow through."""
        return self.online(observations, **kwargs)

    def run_optimizer_step(self, loss: th.Tensor, settings: StepSettings) -> th.Tensor:
        self.policy.optimizer.zero_grad()
        loss.backward()
        gradient_norm = th.nn.utils.clip_grad_norm_(self.parameters, settings.max_grad_norm)
        if (loss + gradient_norm).isfinite():
            self.policy.optimizer.step()
            if settings.tau:
                self.update_target(settings.tau)
        return gradient_norm

    def update_target(self, tau: float) -> None:
        polyak_update(self.parameters, self.target_parameters, tau)
        self.copy_running_statistics()

    def compute_action_scores(self, observations: Observations) -> np.ndarray:
        if self.inference_backend:
            return self.inference_backend.compute_action_scores(observations)
        self._category_validator.validate(observations)
        return self.launch_action_scores(observations).numpy(force=True)

    def launch_action_scores(self, observations: Observations) -> th.Tensor:
        return self.forward_action_scores(to_device(observations, self.device))

    def forward_action_scores(self, observations: PyTorchObs) -> th.Tensor:
        self.policy.set_training_mode(False)
        with th.no_grad(), self.autocast():
            return self._score_actions(observations).float()

    def autocast(self) -> AbstractContextManager:
        # A CUDA graph cannot use autocast's cache of cast weights.
        return th.autocast(self.device.type, th.bfloat16, cache_enabled=False) if self.bfloat16 else nullcontext()


def _unpack_result(outputs: np.ndarray) -> StepResult:
    td_errors, gaps = outputs[:-N_SCALAR_RESULTS].reshape(2, -1)
    return StepResult(td_errors, gaps, *outputs[-N_SCALAR_RESULTS:].tolist())
