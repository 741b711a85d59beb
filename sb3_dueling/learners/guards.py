"""Guards that detect, in microseconds, when the tensors and modules bound by a fast path are no longer the policy's."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_

import torch as th
from torch import nn

from sb3_dueling.learners import torch_internals

Guard = Callable[[], bool]


def is_hooked(network: nn.Module) -> bool:
    """Whether the user's own code may run inside the network's passes, where a fast path would skip it."""
    modules = list(network.modules())
    is_patched = any("forward" in vars(module) for module in modules)
    return (
        is_patched
        or bool(torch_internals.find_missing_api())
        or torch_internals.has_hooks(modules, list(network.parameters()))
    )


def guard_memory(network: nn.Module) -> Guard:
    return _guard_values(th.Tensor.data_ptr, [*network.parameters(), *network.buffers()])


def guard_requires_grad(network: nn.Module) -> Guard:
    return _guard_values(attrgetter("requires_grad"), list(network.parameters()))


def guard_network(network: nn.Module) -> Guard:
    if torch_internals.find_missing_api():
        return lambda: False
    modules = list(network.modules())
    parameters = list(network.parameters())
    members = [torch_internals.get_members(module) for module in modules]
    children = [child_dict for child_dict, *_ in members if child_dict]
    expected_children = [dict(child_dict) for child_dict in children]
    tensor_dicts = [tensor_dict for _, *dicts in members for tensor_dict in dicts if tensor_dict]
    # A module's own dict grows when its forward() is patched or compiled.
    tensor_guard = _guard_dicts(tensor_dicts, list(map(vars, modules)))
    memory_guard = guard_memory(network)
    hook_guard = _guard_hooks(lambda: torch_internals.has_hooks(modules, parameters))
    return lambda: children == expected_children and tensor_guard() and memory_guard() and hook_guard()


def guard_optimizer(optimizer: th.optim.Optimizer) -> Guard:
    state_guard = _guard_dicts([vars(optimizer), optimizer.state, *optimizer.state.values()], [optimizer.param_groups])
    hook_guard = _guard_hooks(lambda: torch_internals.has_step_hooks(optimizer))
    return lambda: state_guard() and hook_guard()


def _guard_values(read: Callable, items: list) -> Guard:
    values = list(map(read, items))
    return lambda: list(map(read, items)) == values


def _guard_dicts(dicts: list, containers: list) -> Guard:
    """``dicts`` must keep their values, and ``containers`` their lengths."""
    views = [mapping.values() for mapping in dicts]
    containers = dicts + containers
    values = list(chain(*views))
    total_length = sum(map(len, containers))
    return lambda: sum(map(len, containers)) == total_length and all(map(is_, values, chain(*views)))


def _guard_hooks(has_hooks: Callable[[], bool]) -> Guard:
    was_hooked = has_hooks()
    hook_count = torch_internals.count_hooks()
    # The search is slow, and cannot find a first hook until one has been registered somewhere.
    return lambda: (not was_hooked and torch_internals.count_hooks() == hook_count) or has_hooks() == was_hooked
