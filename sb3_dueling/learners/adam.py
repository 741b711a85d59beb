"""Adam for the fast learners. They work on the optimizer's own state, so it saves, loads and steps as usual."""

from contextlib import suppress

import torch as th

from sb3_dueling.learners import torch_internals
from sb3_dueling.learners.base import UnsupportedPolicyError
from sb3_dueling.learners.guards import guard_optimizer, guard_requires_grad
from sb3_dueling.policies import DuelingDQNPolicy

STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


def check_adam(policy: DuelingDQNPolicy) -> None:
    """Raises ``UnsupportedPolicyError`` unless the policy's optimizer is plain Adam or AdamW."""
    optimizer = policy.optimizer
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        raise UnsupportedPolicyError(f"the optimizer is {type(optimizer).__name__}, not Adam")
    if torch_internals.has_step_hooks(optimizer) or "step" in vars(optimizer):
        raise UnsupportedPolicyError("the optimizer's step is hooked")
    group, *other_groups = optimizer.param_groups
    if other_groups or list(map(id, group["params"])) != list(map(id, policy.q_net.parameters())):
        raise UnsupportedPolicyError("the optimizer does not hold the online network as one group")
    if group["amsgrad"] or group["maximize"] or group["differentiable"]:
        raise UnsupportedPolicyError("the optimizer uses amsgrad, maximize or differentiable")


def check_lazy_adam(policy: DuelingDQNPolicy) -> None:
    """Raises ``UnsupportedPolicyError`` unless Adam can skip the columns of a lookup that have no momentum."""
    if policy.q_net.lookups and policy.optimizer.param_groups[0]["weight_decay"]:
        raise UnsupportedPolicyError("`weight_decay` moves every column of a lookup at every step")


class AdamState:
    """The settings and state of a policy's optimizer. Raises ``UnsupportedPolicyError`` unless it is plain Adam or AdamW."""

    def __init__(self, policy: DuelingDQNPolicy) -> None:
        check_adam(policy)
        optimizer = policy.optimizer
        self.policy = policy
        self.optimizer = optimizer
        self.group = optimizer.param_groups[0]
        self.parameters: list[th.Tensor] = list(policy.q_net.parameters())
        for parameter in self.parameters:
            state = optimizer.state[parameter]
            state["step"] = state.get("step", th.tensor(0.0)).to(parameter.device, th.float32)
            for name in ("exp_avg", "exp_avg_sq"):
                # Fused kernels iterate over a parameter and its moments together, so they need one memory layout.
                if name not in state or state[name].stride() != parameter.stride():
                    state[name] = th.empty_like(parameter).copy_(state.get(name, th.tensor(0.0)))
        self.steps, self.exp_avgs, self.exp_avg_sqs = (
            [optimizer.state[parameter][name] for parameter in self.parameters] for name in STATE_KEYS
        )
        self._optimizer_guard = guard_optimizer(optimizer)
        self._requires_grad_guard = guard_requires_grad(policy.q_net)

    def rebind_state(self) -> None:
        """``load_state_dict`` gives the optimizer new tensors. Copy their values into the bound tensors, and restore those."""
        if self.policy.optimizer is not self.optimizer:
            return
        with suppress(UnsupportedPolicyError):  # then this is no longer current
            self.group = AdamState(self.policy).group  # which also fills in any state that was not loaded
            for parameter, *tensors in zip(self.parameters, self.steps, self.exp_avgs, self.exp_avg_sqs, strict=True):
                state = self.optimizer.state[parameter]
                state.update({name: tensor.copy_(state[name]) for name, tensor in zip(STATE_KEYS, tensors, strict=True)})
            self._optimizer_guard = guard_optimizer(self.optimizer)

    def is_current(self) -> bool:
        return self.policy.optimizer is self.optimizer and self._optimizer_guard() and self._requires_grad_guard()

    def get_hyperparameters(self) -> tuple[float, float, float, float, bool]:
        """beta1, beta2, eps, the weight decay, and whether that is decoupled as in AdamW."""
        group = self.group
        beta1, beta2 = group["betas"]
        is_decoupled = bool(group["decoupled_weight_decay"])
        return float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"]), is_decoupled
