"""Compares a script's run with a checkpoint's. Descriptions hold only primitive values, which are equal across processes."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.config import ATTRIBUTES, DQNConfig, read_settings
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.learners import learning_rates
from sb3_dueling.policies import CnnPolicy, NatureCnnPolicy
from sb3_dueling.schedules import InverseSqrtSchedule, unwrap_schedule

IGNORED_SETTINGS = ("accelerate",)  # it selects the backend, and not the objective
_NORMALIZER_OPTIONS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_PERFORMANCE_OPTIONS = ("fused", "foreach", "capturable")
_DEFAULT_ADAM_DESCRIPTION = {"class": "Adam"}

type Description = dict[str, Any]
type Difference = tuple[str, object, object]  # a name, the saved value and the current one


def describe_settings(attributes: dict[str, Any], names: Collection[str], normalizer: VecNormalize | None) -> Description:
    """Describe the settings in ``names`` and the env and policy, from the attributes of the current or a saved model."""
    description = {name: value for name, value in read_settings(attributes).items() if name in names}
    if "learning_rate" in names:
        description["learning_rate"] = [FloatSchedule(attributes["learning_rate"])(progress) for progress in (1.0, 0.5)]
    description |= {name: attributes[name] for name in ("n_envs", "policy_class", "observation_space", "action_space")}
    description["VecNormalize"] = normalizer is not None
    if normalizer is not None:
        description |= {f"VecNormalize.{name}": vars(normalizer).get(name) for name in _NORMALIZER_OPTIONS}
    return to_primitives(description)


def describe_details(model: DuelingDoubleDQN, names: Collection[str]) -> Description:
    """Describe what is compared in both directions: the settings in ``names`` with a fixed default, optimizer, schedules."""
    signature = inspect.signature(DuelingDoubleDQN).parameters
    config = model.get_config()
    description = {ATTRIBUTES[name]: getattr(config, name) for name in names if signature[name].default is not None}
    description["optimizer"] = _describe_optimizer(model.policy.optimizer)
    if not isinstance(unwrap_schedule(model.lr_schedule), InverseSqrtSchedule):
        description["lr_schedule"] = _sample_schedule(model.lr_schedule)
    schedule = model.exploration_schedule
    linear_arguments = config.exploration_initial_eps, config.exploration_final_eps, config.exploration_fraction
    is_linear = type(schedule) is LinearSchedule and (schedule.start, schedule.end, schedule.end_fraction) == linear_arguments
    if not (is_linear or isinstance(schedule, InverseSqrtSchedule)):
        description["exploration_schedule"] = _sample_schedule(schedule)
    return to_primitives(description)


def find_changed_settings(
    model: DuelingDoubleDQN,
    names: Collection[str],
    attributes: dict[str, Any],
    normalizer: VecNormalize | None,
    initial: Description,
) -> Iterator[Difference]:
    """A setting may match the saved ``attributes`` or its ``initial`` value, as a callback may have changed it."""
    current = describe_settings(vars(model), names, model.get_vec_normalize_env())
    saved = describe_settings(attributes, names, normalizer)
    if is_renamed_policy(model.policy_class, attributes):
        del saved["policy_class"]
    for name in ("observation_space", "action_space"):
        if attributes[name] == getattr(model, name):  # a space that another Gymnasium has saved may print differently
            del saved[name]
    for name, value in saved.items():
        if name in current and current[name] not in (value, initial.get(name, value)):
            yield name, value, current[name]


def find_changed_total_timesteps(current: dict[str, Any], saved: dict[str, Any]) -> Iterator[Difference]:
    """A call matches if it ends at the same timestep, or has the same length. Both arguments are a model's attributes."""
    saved_length = saved["_component_states"]["scheduler"]["call_length"]
    current_length = current["_component_states"]["scheduler"]["call_length"]
    if saved["_total_timesteps"] != current["_total_timesteps"] and saved_length != current_length:
        yield "total_timesteps", saved_length, current_length


def find_changed_details(
    saved: Description, current: Description, names: Collection[str], config: DQNConfig
) -> Iterator[Difference]:
    """A schedule or an optimizer that the script leaves at its default does not count as a change."""
    ignored_names = {"lr_schedule", "exploration_schedule"} - current.keys()
    is_constant_by_default = not (
        config.learning_rate_decay or "learning_rate_decay" in names or callable(config.learning_rate)
    )
    # The run's `learning_rate` may have been the default of its release, which implies `learning_rate_decay`.
    if (
        is_constant_by_default
        and "lr_schedule" not in saved
        and current.get("lr_schedule") == _sample_schedule(FloatSchedule(config.learning_rate))
    ):
        ignored_names.add("lr_schedule")
    ignored_names |= set(ATTRIBUTES.values()) - saved.keys()  # find_changed_settings() compares those
    if current["optimizer"] == _DEFAULT_ADAM_DESCRIPTION and "policy_kwargs" not in names:
        ignored_names.add("optimizer")
    if ("zoo" in saved) != ("zoo" in current):  # a run may move between the zoo and a script
        ignored_names.add("zoo")
    for name in saved | current:
        saved_value = saved.get(name, "(default)")
        current_value = current.get(name, "(default)")
        if name not in ignored_names and saved_value != current_value:
            yield name, saved_value, current_value


def is_renamed_policy(policy_class: object, saved: dict[str, Any]) -> bool:
    """Up to format 2, ``CnnPolicy`` built the network that is now ``NatureCnnPolicy``'s."""
    if saved["policy_class"] is not CnnPolicy or policy_class is not NatureCnnPolicy:
        return False
    architecture = saved["_architecture"]  # a function up to format 2, and its result in later formats
    return callable(architecture) or architecture["features_extractor_class"] is NatureCnnPolicy.default_extractor_class


def _describe_optimizer(optimizer: th.optim.Optimizer) -> Description:
    """Describe the optimizer's class and its non-default options, however the script has set them."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(type(optimizer)).parameters.items()}
    names = [name for name in optimizer.defaults if name in defaults and name not in _PERFORMANCE_OPTIONS]
    description = {"class": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        for name in names:
            is_non_default = (
                learning_rates.is_new_optimizer(optimizer)
                if name == "lr"
                else to_primitives(group[name]) != to_primitives(defaults[name])
            )
            if is_non_default:
                description[f"{name} of group {index}" if index else name] = group[name]
    return description


def _sample_schedule(schedule: Callable[[float], float]) -> list[float]:
    """Return 100 values of ``schedule``, rounded because the last bits may differ between machines."""
    return [float(f"{float(schedule(1 - percent / 100)):.9g}") for percent in range(100)]


def to_primitives(value: object) -> Any:
    """Convert ``value`` to dicts, lists, numbers and strings. Any other object becomes its name or its ``repr``."""
    if isinstance(value, dict):
        return {key: to_primitives(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | th.Tensor):
        return to_primitives(value.tolist())
    if isinstance(value, list | tuple):
        return [to_primitives(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_primitives, value), key=repr)
    if isinstance(value, int | float | str | np.number | None):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
