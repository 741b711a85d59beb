"""The eager step with PyTorch's fused and multi-tensor kernels. It never reads a value back, so it can be captured."""

import torch as th

from sb3_dueling.learners import torch_internals
from sb3_dueling.learners.adam import AdamState
from sb3_dueling.learners.base import StepSettings
from sb3_dueling.learners.eager import EagerLearner
from sb3_dueling.policies import DuelingDQNPolicy


class FusedLearner(EagerLearner):
    """
    Takes any network. Raises ``UnsupportedPolicyError`` unless the optimizer is plain Adam or AdamW.

    :param asynchronous: Whether ``run_updates`` returns without waiting for the steps
    """

    name = "eager PyTorch with fused Adam"

    def __init__(self, policy: DuelingDQNPolicy, bfloat16: bool = False, asynchronous: bool = False) -> None:
        self.adam = AdamState(policy)
        self._adam_step, self._norms, self._interpolate = torch_internals.get_fused_functions()
        super().__init__(policy, bfloat16)
        self.asynchronous = asynchronous

    def backward(self, loss: th.Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()

    def run_optimizer_step(self, loss: th.Tensor, settings: StepSettings) -> th.Tensor:
        self.backward(loss)
        used_indices = [index for index, parameter in enumerate(self.parameters) if parameter.grad is not None]
        parameters, exp_avgs, exp_avg_sqs, steps = (
            [tensors[index] for index in used_indices]
            for tensors in (self.parameters, self.adam.exp_avgs, self.adam.exp_avg_sqs, self.adam.steps)
        )
        gradients: list = [parameter.grad for parameter in parameters]
        beta1, beta2, eps, weight_decay, decoupled = self.adam.get_hyperparameters()
        with th.no_grad():
            gradient_norm = th.linalg.vector_norm(th.stack(self._norms(gradients)))
            self._adam_step(
                *(parameters, gradients, exp_avgs, exp_avg_sqs, [], steps),
                fused=True,
                # Meant for mixed precision, these two clip the gradients and skip a diverged step on the device.
                grad_scale=((gradient_norm + 1e-6) / settings.max_grad_norm).clamp(min=1.0),
                found_inf=(loss + gradient_norm).isfinite().logical_not().float(),
                lr=self.get_learning_rate(),
                beta1=beta1,
                beta2=beta2,
                eps=eps,
                weight_decay=weight_decay,
                decoupled_weight_decay=decoupled,
                amsgrad=False,
                maximize=False,
            )
        if settings.tau:
            self.update_target(settings.tau)
        return gradient_norm

    def get_learning_rate(self) -> float | th.Tensor:
        return self.adam.group["lr"]

    def update_target(self, tau: float) -> None:
        with th.no_grad():
            self._interpolate(self.target_parameters, self.parameters, tau)
        self.copy_running_statistics()

    def is_current(self) -> bool:
        return super().is_current() and self.adam.is_current()
