"""Distinguishes a learning rate set by the model from one set by a script, through keys in the optimizer's groups."""

from typing import Any

import torch as th


def set_rate(optimizer: th.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["scheduled_lr"] = rate


def adopt_rate(optimizer: th.optim.Optimizer, is_explicit_rate: bool) -> None:
    """Record the current rate as set by the model. ``is_explicit_rate`` is True if the user passed `learning_rate`."""
    group = optimizer.param_groups[0]
    group["scheduled_lr"] = group["lr"]
    group["lr_was_given"] = is_explicit_rate


def is_explicit(optimizer: th.optim.Optimizer) -> bool:
    return optimizer.param_groups[0].get("lr_was_given", False)


def clear_explicit_flag(optimizer_state: dict[str, Any]) -> None:
    for group in optimizer_state.get("param_groups", ()):
        group["lr_was_given"] = False


def get_external_rate(optimizer: th.optim.Optimizer) -> float | None:
    group = optimizer.param_groups[0]
    return float(group["lr"]) if group["lr"] != group.get("scheduled_lr", group["lr"]) else None


def is_new_optimizer(optimizer: th.optim.Optimizer) -> bool:
    """Whether a script has assigned the optimizer, and its rate is still the one that it was built with."""
    group = optimizer.param_groups[0]
    return "scheduled_lr" not in group and group["lr"] == optimizer.defaults.get("lr")
