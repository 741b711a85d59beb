"""The search space of ``-optimize``. The network and the amount of training keep their configured values."""

from collections.abc import Collection
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial
from rl_zoo3.utils import SimpleLinearSchedule

from sb3_dueling.config import DQNConfig

# The trial's user attribute that names the settings that are not searched.
FIXED_SETTINGS_ATTRIBUTE = "fixed_settings"


def find_fixed_settings(hyperparams: dict[str, Any], overridden_names: Collection[str]) -> list[str]:
    """
    Return the settings that a trial must not replace.

    :param hyperparams: The configuration that trials start from
    :param overridden_names: The names passed with ``--hyperparams``
    """
    fixed_names = set(overridden_names)
    if fixed_names & {"tau", "target_update_interval"}:  # the meaning of each depends on the other
        fixed_names |= {"tau", "target_update_interval"}
    if fixed_names & {"learning_rate", "learning_rate_decay"}:
        fixed_names |= {"learning_rate", "learning_rate_decay"}
    if hyperparams.get("replay_buffer_class") is not None:
        fixed_names |= {"n_steps", "prioritized_replay_alpha", "prioritized_replay_beta0"}
    if hyperparams.get("prioritized_replay") is False:
        fixed_names |= {"prioritized_replay_alpha", "prioritized_replay_beta0"}
    return sorted(fixed_names)


def sample_params(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Sample the constructor arguments of one trial. The signature is the zoo's."""
    suggesters = {
        "learning_rate": lambda _: _suggest_learning_rate(trial),
        "gamma": lambda _: trial.suggest_float("one_minus_gamma", 1e-3, 0.05, log=True),
        "batch_size": lambda name: trial.suggest_categorical(name, [32, 64, 128, 256]),
        "n_steps": lambda name: trial.suggest_int(name, 1, 10, log=True),
        "tau": lambda name: trial.suggest_float(name, 1e-3, 0.1, log=True),
        "loss": lambda name: trial.suggest_categorical(name, ["huber", "mse"]),
        "prioritized_replay_alpha": lambda name: trial.suggest_float(name, 0.0, 1.0),
        "prioritized_replay_beta0": lambda name: trial.suggest_float(name, 0.2, 1.0),
        "exploration_fraction": lambda _: _suggest_exploration_schedule(trial),
        "exploration_per_episode": lambda name: trial.suggest_categorical(name, [True, False]),
        "exploration_final_eps": lambda name: trial.suggest_float(name, 1e-3, 0.4, log=True),
        "exploration_max_hold": lambda name: trial.suggest_int(name, 1, 100, log=True),
    }
    fixed_names = trial.user_attrs.get(FIXED_SETTINGS_ATTRIBUTE, [])
    for name, suggest in suggesters.items():
        if name not in fixed_names:
            suggest(name)
    # The zoo builds schedules for a loaded trial, but not for a sampled one.
    return convert_schedules(convert_params(trial.params))


def convert_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """Build the schedule for ``lin_1e-3``. Unlike in the zoo, a number stays a float, as it does in a script."""
    if isinstance(learning_rate := hyperparams.get("learning_rate"), str):
        hyperparams["learning_rate"] = SimpleLinearSchedule(float(learning_rate.removeprefix("lin_")))
    return hyperparams


def _suggest_learning_rate(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 2e-5, 6e-3, log=True)
    if not trial.suggest_categorical("learning_rate_decay", [True, False]):
        trial.suggest_categorical("lr_schedule", ["constant", "linear"])


def _suggest_exploration_schedule(trial: optuna.Trial) -> None:
    if trial.suggest_categorical("exploration_schedule", ["default", "linear"]) == "linear":
        trial.suggest_float("exploration_fraction", 0.02, 0.5)


class DefaultsFirstSampler(BaseSampler):
    """Gives trial 0 the default settings, so that a search has them as its baseline. ``sampler`` samples all others."""

    def __init__(self, sampler: BaseSampler, defaults: DQNConfig) -> None:
        self._sampler = sampler
        one_minus_gamma = round(1 - defaults.gamma, 12)
        self._params = defaults.to_dict() | dict(one_minus_gamma=one_minus_gamma, exploration_schedule="default")

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._sampler.infer_relative_search_space(study, trial) if trial.number else {}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> dict:
        return self._sampler.sample_relative(study, trial, search_space)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> object:
        if trial.number == 0:
            return self._params[param_name]
        return self._sampler.sample_independent(study, trial, param_name, param_distribution)

    def reseed_rng(self) -> None:
        self._sampler.reseed_rng()

    def before_trial(self, *args: Any, **kwargs: Any) -> None:
        self._sampler.before_trial(*args, **kwargs)

    def after_trial(self, *args: Any, **kwargs: Any) -> None:
        self._sampler.after_trial(*args, **kwargs)


def convert_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """
    Convert the values that Optuna stored for a trial to settings, in the format of a YAML file.

    :param sampled_params: The trial's ``params``
    """
    settings = dict(sampled_params)
    if "one_minus_gamma" in settings:
        settings["gamma"] = 1 - settings.pop("one_minus_gamma")
    if settings.pop("lr_schedule", None) == "linear":
        settings["learning_rate"] = f"lin_{settings['learning_rate']}"
    if settings.pop("exploration_schedule", None) == "default":
        settings["exploration_fraction"] = None
    if "tau" in settings:
        # The sampled tau is per gradient step. With the configured interval, the target network would barely change.
        settings["target_update_interval"] = None
    return settings
