"""All uses of PyTorch's private API. If one of the names is missing, steps run eagerly."""

from collections.abc import Callable
from importlib import import_module

import torch as th
from torch import nn

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def find_missing_api() -> str | None:
    """What this version of PyTorch lacks, if anything. The other functions here are safe only if it lacks nothing."""
    module = nn.Identity()
    parameter = nn.Parameter(th.zeros(1))
    try:
        get_members(module)
        has_hooks([module], [parameter])
        has_step_hooks(th.optim.SGD([parameter]))
        count_hooks()
        get_fused_functions()
    except (ImportError, AttributeError) as error:
        return str(error)
    return None


def get_members(module: nn.Module) -> tuple[dict, dict, dict]:
    """The live dicts of a module's children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def has_hooks(modules: list[nn.Module], parameters: list[nn.Parameter]) -> bool:
    global_scope = import_module("torch.nn.modules.module")
    return (
        any(getattr(global_scope, f"_global{name}") for name in _MODULE_HOOKS)
        or any(getattr(module, name) for module in modules for name in (*_MODULE_HOOKS, "_compiled_call_impl"))
        or any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)
    )


def has_step_hooks(optimizer: th.optim.Optimizer) -> bool:
    global_scope = import_module("torch.optim.optimizer")
    hooks = (global_scope._global_optimizer_pre_hooks, global_scope._global_optimizer_post_hooks)
    return any((*hooks, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks))


def count_hooks() -> int:
    """How many hooks of any kind this process has ever registered."""
    return th.utils.hooks.RemovableHandle.next_id


def get_fused_functions() -> tuple[Callable, Callable, Callable]:
    """Adam's step as a function, and the norm and in-place interpolation of many tensors at once."""
    return import_module("torch.optim.adam").adam, th._foreach_norm, th._foreach_lerp_
