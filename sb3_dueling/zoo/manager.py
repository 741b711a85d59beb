"""The zoo's ``ExperimentManager`` adapted for ``dueling_dqn``. Other algorithms keep the original."""

import argparse
import ast
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pprint import pprint
from types import SimpleNamespace
from typing import Any

import optuna
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, validation
from sb3_dueling.config import DefaultsContext, DQNConfig
from sb3_dueling.nesting import flatten_space
from sb3_dueling.policies import uses_image_defaults
from sb3_dueling.self_play import is_self_play
from sb3_dueling.serialization import identity
from sb3_dueling.zoo import ALGO
from sb3_dueling.zoo.config import read_config_block
from sb3_dueling.zoo.games import is_game
from sb3_dueling.zoo.masked_envs import wrap_with_masks
from sb3_dueling.zoo.search_space import FIXED_SETTINGS_ATTRIBUTE, DefaultsFirstSampler, convert_schedules, find_fixed_settings

# A wheel holds hyperparams/ inside the package, a checkout beside it.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CONFIG_ROOT = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "hyperparams").is_dir() else _PACKAGE_DIRECTORY.parent
DEFAULT_CONFIG = _CONFIG_ROOT / "hyperparams" / f"{ALGO}.yml"


def _check_learning_rate(name: str, value: object) -> float | str:
    if isinstance(value, str) and value.startswith("lin_"):
        return f"lin_{validation.check_non_negative(name, value.removeprefix('lin_'))}"
    check = validation.make_number_check("a number, 0 or more, or a schedule such as lin_1e-3", lambda rate: rate >= 0)
    return check(name, value)


def _check_expression(name: str, value: object) -> None:
    if isinstance(value, str):
        try:
            ast.parse(value.strip(), mode="eval")
        except SyntaxError as error:
            validation.raise_invalid_value(name, value, f"a Python expression ({error.msg})")


# The numbers that the zoo uses before it passes them to the algorithm. YAML reads `1e-3` and `5e4` as strings.
NUMERIC_CHECKS: dict[str, validation.Check[float | str]] = {
    "n_timesteps": validation.make_integer_check(1),
    "n_envs": validation.make_integer_check(1),
    "frame_stack": validation.make_integer_check(1),
    "gamma": validation.check_fraction,
    "learning_rate": _check_learning_rate,
}
# The zoo evaluates these if they are strings.
EXPRESSION_SETTINGS = {"policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "normalize", "monitor_kwargs"}
# The zoo's own keys that change a run, besides env_kwargs.
ENV_SETTINGS = ("env_wrapper", "vec_env_wrapper", "frame_stack")
CHECKPOINT_CALLBACK_NAME = ResumableCheckpointCallback.__name__
MAKE_NATIVE_PATH = "sb3_dueling.envs.atari.make_native"


def _get_first_name(wrappers: object) -> object:
    """The zoo takes a name, a mapping from a name to its arguments, or a list of either."""
    while isinstance(wrappers, list | dict):
        wrappers = next(iter(wrappers), None)
    return wrappers


class _TemplateVecEnv(DummyVecEnv):
    """Creates only the first env, which is all that ``make_native`` reads. Each Atari game takes 0.1 s to create."""

    def __init__(self, env_fns: list[Callable]) -> None:
        super().__init__(env_fns[:1])
        self.num_envs = len(env_fns)


class DuelingExperimentManager(ExperimentManager):
    """Takes the arguments of ``ExperimentManager``, which instantiates this class for ``dueling_dqn``."""

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        kwargs["config"] = config or str(DEFAULT_CONFIG)
        super().__init__(*args, **kwargs)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        print(f"Loading hyperparameters from: {self.config}")
        hyperparams = read_config_block(self.config, self.env_name.gym_id, self._is_atari)
        if self.continue_training and self.config == str(DEFAULT_CONFIG):  # the agent has its own network
            hyperparams.pop("policy_kwargs", None)
        hyperparams |= self._load_trial_settings() | (self.custom_hyperparams or {})
        for name in ("policy", "n_timesteps"):
            if hyperparams.get(name) is None:
                raise ValueError(f"The settings for {self.env_name.gym_id} in {self.config} have no `{name}`.")
        hyperparams |= {
            name: check(name, hyperparams[name]) for name, check in NUMERIC_CHECKS.items() if hyperparams.get(name) is not None
        }
        for name in EXPRESSION_SETTINGS & hyperparams.keys():
            _check_expression(name, hyperparams[name])
        if "env_kwargs" in hyperparams and self.env_kwargs:  # the command line takes precedence
            hyperparams["env_kwargs"] = self.env_kwargs
        # The zoo would evaluate without the configuration's env_kwargs.
        self.eval_env_kwargs = self.eval_env_kwargs or hyperparams.get("env_kwargs", {})
        if self.vec_env_class is DummyVecEnv and _get_first_name(hyperparams.get("vec_env_wrapper")) == MAKE_NATIVE_PATH:
            self.vec_env_class = _TemplateVecEnv
        saved_hyperparams = OrderedDict(sorted(hyperparams.items()))
        print("Default hyperparameters for environment (ones being tuned will be overridden):")
        pprint(saved_hyperparams)
        return hyperparams, saved_hyperparams

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        experiment = super().setup_experiment()
        if experiment is not None:
            self._configure_checkpoint_callbacks(*experiment)
        return experiment

    def _configure_checkpoint_callbacks(self, model: BaseAlgorithm, saved_hyperparams: dict[str, Any]) -> None:
        """Pass the zoo's env settings and seed to the run's checkpoint callbacks."""
        checkpoint_callbacks = [callback for callback in self.callbacks if isinstance(callback, ResumableCheckpointCallback)]
        if not checkpoint_callbacks:
            return
        zoo_settings = {name: saved_hyperparams.get(name) for name in ENV_SETTINGS} | dict(env=self.env_name.gym_id)
        zoo_settings["env_kwargs"] = {name: value for name, value in self.env_kwargs.items() if name != "render_mode"}
        zoo_settings["trained_agent"] = self.trained_agent and Path(self.trained_agent).name
        if has_random_seed := self._has_random_seed():
            self.callbacks.append(_TrainingStartCallback(partial(self._record_seed, model, saved_hyperparams)))
        for callback in checkpoint_callbacks:
            callback.external_settings = dict(zoo={name: value for name, value in zoo_settings.items() if value})
            if has_random_seed:
                callback.ignored_settings += ("seed",)
            seed = "random" if has_random_seed else str(self.seed)
            callback.save_path = Path(str(callback.save_path).replace("{seed}", seed))

    def _has_random_seed(self) -> bool:
        """The zoo overwrites ``args.seed`` with the random seed that it generates, so this parses the command line."""
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--seed", type=int, default=-1)
        return hasattr(self.args, "conf_file") and parser.parse_known_args(sys.argv[1:])[0].seed < 0

    def _record_seed(self, model: BaseAlgorithm, saved_hyperparams: dict[str, Any]) -> None:
        """Save the model's seed in the zoo's files, as a resumed run keeps its original seed."""
        if model.seed is not None and model.seed != self.seed:
            self.seed = model.seed
            self.args.seed = model.seed
            print(f"Seed of the resumed run: {self.seed}")
            self._save_config(saved_hyperparams)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        """The zoo records ``policy`` and ``policy_kwargs``, and then ignores them, so they must match the agent's."""
        overrides = dict(hyperparams)
        if self.config == str(DEFAULT_CONFIG):
            overrides = {name: overrides[name] for name in overrides.keys() & (self.custom_hyperparams or {})}
        model = super()._load_pretrained_agent(hyperparams, env)
        assert isinstance(model, DuelingDoubleDQN)
        saved_settings = vars(model.policy) | model.policy.architecture | model.policy_kwargs | dict(policy=model.policy_class)
        requested_settings = dict(overrides.get("policy_kwargs") or {})
        policy = model.policy_aliases.get(overrides.get("policy", ""), overrides.get("policy"))
        if not identity.is_renamed_policy(policy, vars(model)):
            requested_settings["policy"] = policy
        for name, value in identity.to_primitives(requested_settings).items():
            if value is not None and value != (saved_value := identity.to_primitives(saved_settings.get(name))):
                raise ValueError(
                    f"{self.trained_agent} has `{name}={saved_value}`, which cannot change to {value}. "
                    "Continue with the same `policy` and `policy_kwargs`, or train a new agent."
                )
        return model

    def _load_trial_settings(self) -> dict[str, Any]:
        """Return the settings of ``--trial-id``. The zoo ignores trial 0, and any trial whose study is not named."""
        if self.trial_id is None:
            return {}
        if not (self.storage and self.study_name):
            raise ValueError(
                f"`--trial-id {self.trial_id}` needs the --storage and --study-name of the search, "
                f"got {self.storage!r} and {self.study_name!r}."
            )
        try:
            settings = self.load_trial(self.storage, self.study_name, self.trial_id)
        except IndexError:
            raise ValueError(f"The study {self.study_name!r} has no trial {self.trial_id}.") from None
        overrides = self.custom_hyperparams or {}
        return {name: value for name, value in settings.items() if name not in find_fixed_settings(overrides, overrides)}

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        return convert_schedules(hyperparams)

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> tuple:
        result = super()._preprocess_hyperparams(hyperparams)
        # A new dict: evaluation and `enjoy` use the original, and so play against an opponent.
        if is_game(self.env_name.gym_id):
            self.env_kwargs = self.env_kwargs | dict(self_play=True)
        return result

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        """The zoo's only hook that gets both the settings and the env, before the model is built."""
        has_default_policy = self.config == str(DEFAULT_CONFIG) and "policy" not in (self.custom_hyperparams or {})
        is_tuple = isinstance(env.observation_space, spaces.Tuple) and hyperparams["policy"] in ("MlpPolicy", "CnnPolicy")
        if is_tuple or (has_default_policy and isinstance(env.observation_space, spaces.Dict)):
            hyperparams["policy"] = "MultiInputPolicy"
            saved_hyperparams["policy"] = "MultiInputPolicy"
        self._observation_space = flatten_space(env.observation_space)
        self._is_self_play = is_self_play(env)
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    def _create_sampler(self, sampler_method: str) -> optuna.samplers.BaseSampler:
        policy = self._hyperparams["policy"]
        policy_class = DuelingDoubleDQN.policy_aliases.get(policy, policy)
        uses_images = uses_image_defaults(policy_class, self._hyperparams.get("policy_kwargs"), self._observation_space)
        defaults = DQNConfig.resolve({}, DefaultsContext(self.n_envs, uses_images, is_self_play=self._is_self_play))
        return DefaultsFirstSampler(super()._create_sampler(sampler_method), defaults)

    def hyperparameters_optimization(self) -> None:
        # A checkpoint directory belongs to one run, and each trial is another.
        callbacks = self.specified_callbacks if isinstance(self.specified_callbacks, list) else [self.specified_callbacks]
        self.specified_callbacks = [
            callback for callback in callbacks if CHECKPOINT_CALLBACK_NAME not in str(_get_first_name(callback))
        ]
        if len(self.specified_callbacks) < len(callbacks):
            print(f"Trials run without {CHECKPOINT_CALLBACK_NAME}. To resume a search, use --storage and --study-name.")
        super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        trial.set_user_attr(FIXED_SETTINGS_ATTRIBUTE, find_fixed_settings(self._hyperparams, self.custom_hyperparams or {}))
        return super().objective(trial)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        # Training envs too: EvalCallback expects both to be wrapped alike.
        return wrap_with_masks(super().create_envs(n_envs, eval_env, no_log))

    def learn(self, model: BaseAlgorithm) -> None:
        # With --trained-agent, the step count and the schedules continue. The zoo cannot pass this argument.
        learn = partial(model.learn, reset_num_timesteps=not self.continue_training)
        super().learn(SimpleNamespace(learn=learn, env=model.env))  # type: ignore[arg-type]


class _TrainingStartCallback(BaseCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def _on_training_start(self) -> None:
        self._function()

    def _on_step(self) -> bool:
        return True


def patch_experiment_manager() -> None:
    """Make ``ExperimentManager`` and its subclasses create a ``DuelingExperimentManager`` for ``dueling_dqn``."""

    def create_manager(cls: type, args: object = None, algo: str | None = None, *_: object, **__: object) -> ExperimentManager:
        if algo == ALGO and cls is ExperimentManager:
            cls = DuelingExperimentManager
        elif algo == ALGO and not issubclass(cls, DuelingExperimentManager):
            cls = type(cls.__name__, (cls, DuelingExperimentManager), {})
        return object.__new__(cls)

    ExperimentManager.__new__ = staticmethod(create_manager)  # type: ignore[method-assign, assignment]
