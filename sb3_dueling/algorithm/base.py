"""The model's set-up, assignments to its settings, and its files."""

import copy
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling import schedules
from sb3_dueling.actions import ActionEncoding
from sb3_dueling.algorithm import buffers
from sb3_dueling.collection.actor import Actor
from sb3_dueling.collection.collector import RolloutCollector
from sb3_dueling.config import (
    ATTRIBUTES,
    CONSTRUCTOR_SETTINGS,
    EXPLORATION_SETTINGS,
    LEARNING_RATE_SETTINGS,
    DefaultsContext,
    DQNConfig,
    read_settings,
)
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.learners import LearnerCache, LearnerOptions, learning_rates
from sb3_dueling.learners.selection import select_device
from sb3_dueling.nesting import flatten_env
from sb3_dueling.networks.architecture import get_self_play_architecture
from sb3_dueling.normalization import ScaleFitter
from sb3_dueling.offline.dataset import transfer_dataset
from sb3_dueling.policies import (
    DuelingDQNPolicy,
    build_policy,
    check_network_size,
    preserves_spatial_layout,
    uses_image_defaults,
)
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.replay.adapter import SB3_BUFFERS, Replay, copy_transitions, wrap_buffer
from sb3_dueling.self_play import is_self_play, wrap_aec_env
from sb3_dueling.serialization import files, model_io
from sb3_dueling.serialization.files import PathOrFile
from sb3_dueling.spaces import check_observation_space
from sb3_dueling.vec_envs import GymnasiumVecEnv, seed_env

# The attributes whose state_dict() is saved with the model, under their names without the underscore.
SAVED_COMPONENTS = ("_scheduler", "_scale_fitter", "_mask_state")


class BaseDQN(DQN):
    """
    ``_config`` owns the hyperparameters. They are mirrored in SB3's attributes, which are what scripts read and what is saved.
    Before ``_setup_model``, those attributes hold the constructor's arguments.
    """

    policy: DuelingDQNPolicy
    replay_buffer: ReplayBuffer
    _config: DQNConfig
    _replay: Replay

    def __init__(self, policy: str | type[BasePolicy], env: GymEnv | str, arguments: dict[str, Any]) -> None:
        # DQN's constructor takes Discrete actions only.
        super(DQN, self).__init__(
            policy,
            env,
            learning_rate=0.0,
            tensorboard_log=arguments["tensorboard_log"],
            verbose=arguments["verbose"],
            device=arguments["device"],
            support_multi_env=True,
            sde_support=False,
        )
        vars(self).update({attribute: arguments[name] for name, attribute in ATTRIBUTES.items()})
        self._n_calls = 0
        self.exploration_rate = 0.0
        self._logger = Logger(None, [])  # until learn() configures one
        self._selects_device = arguments["device"] == "auto"
        self._architecture: dict[str, Any] | None = None  # the policy's defaults at the time when it was first built
        self._is_self_play = is_self_play(self.env)
        self._scheduler = schedules.Scheduler()
        self._scale_fitter = ScaleFitter()
        self._collector = RolloutCollector()
        self._mask_state = self._collector.mask_state

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = flatten_env(wrap_aec_env(env))
        return DQN._wrap_env(GymnasiumVecEnv(env) if isinstance(env, VectorEnv) else env, verbose, monitor_wrapper)

    def _overrides_train(self) -> bool:
        raise NotImplementedError

    def _resolve_config(self, attributes: dict[str, Any], overrides_train: bool) -> DQNConfig:
        uses_images = uses_image_defaults(attributes["policy_class"], attributes["policy_kwargs"], self.observation_space)
        context = DefaultsContext(attributes["n_envs"], uses_images, overrides_train, attributes["_is_self_play"])
        return DQNConfig.resolve(read_settings(attributes), context)

    def _load_config(self, attributes: dict[str, Any], changes: dict[str, Any]) -> None:
        """The class that saved ``attributes`` may differ from this one, and a default depends on that."""
        config = self._resolve_config(attributes, attributes["_saved_overrides_train"])
        if config.context.overrides_train != self._overrides_train():
            changes = changes | dict(overrides_train=self._overrides_train())
        self._set_config(config.replace(**changes))

    def _setup_model(self) -> None:
        check_observation_space(self.observation_space)
        self._set_config(self._resolve_config(vars(self), self._overrides_train()))
        self._setup_encoder()
        check_network_size(self.policy_class, self.policy_kwargs, self._encoder.space, self.action_space)
        self._setup_lr_schedule()
        self.exploration_schedule = schedules.make_exploration_schedule(self._config)
        self._actor = Actor(ActionEncoding(self.action_space), self._config)
        self._learners = LearnerCache(self._get_learner_options())
        self.set_random_seed(self.seed)
        self._set_buffer(self._create_buffer() if self.replay_buffer is None else self.replay_buffer)
        self._setup_policy()
        self._configure_components()
        interval = self._config.target_update_interval
        if interval is not None and self.n_envs > interval:
            warnings.warn(
                "The number of environments used is greater than the target network update interval "
                f"(n_envs={self.n_envs} > target_update_interval={interval}), "
                f"so the target network is updated every {self.n_envs} timesteps.",
                stacklevel=3,
            )

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = schedules.make_lr_schedule(self._config)

    def _setup_encoder(self) -> None:
        options = self._config.history_length, preserves_spatial_layout(self.policy_class, self.policy_kwargs)
        channels_first = (self.policy_kwargs.get("features_extractor_kwargs") or {}).get("channels_first")
        self._encoder = InputEncoder(self.observation_space, self.action_space, *options, channels_first)

    def _setup_policy(self) -> None:
        arguments = self._encoder.space, self.action_space, self.lr_schedule
        self_play_defaults = partial(get_self_play_architecture, n_actions=self._actor.actions.n_outputs)
        defaults = self._architecture or (self_play_defaults if self._is_self_play else None)
        policy = build_policy(self.policy_class, defaults, *arguments, **self.policy_kwargs)
        if vars(self).pop("_selects_device", False):
            self.device = self.replay_buffer.device = select_device(policy, self.device, self._get_learner_options())
        self.policy = policy.to(self.device)
        self._architecture = self.policy.defaults
        self._create_aliases()
        learning_rates.adopt_rate(self.policy.optimizer, not self._config.learning_rate_decay)

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is not None:
            set_random_seed(seed, using_cuda=self.device.type == "cuda")
            self.action_space.seed(seed)
            if self.env is not None:
                seed_env(self.env, seed)
        self._actor.seed(seed)

    # Settings

    def get_config(self) -> DQNConfig:
        """Return the hyperparameters in use."""
        return self._config

    def _set_config(self, config: DQNConfig) -> None:
        self._config = config
        self._mask_state.use_masking = config.use_masking
        vars(self).update({ATTRIBUTES[name]: value for name, value in config.to_dict().items()})

    def _change_settings(self, **changes: object) -> None:
        """Validate ``changes`` and apply them to every component."""
        previous = self._config
        config = previous.replace(**changes)
        self._configure_replay(self._replay, config)  # it may reject the config
        self._set_config(config)
        self._configure_components()
        if changes.keys() & LEARNING_RATE_SETTINGS:
            self._setup_lr_schedule()
            learning_rates.adopt_rate(self.policy.optimizer, not config.learning_rate_decay)
        if changes.keys() & EXPLORATION_SETTINGS:
            self.exploration_schedule = schedules.make_exploration_schedule(config)
        if changes.keys() & {"buffer_size", "max_buffer_size"}:
            buffers.apply_buffer_size(self._replay, config, self._scheduler.lifetime_timesteps)
        if "seed" in changes:
            self.set_random_seed(self.seed)
        for name in (name for name in changes if getattr(config, name) != getattr(previous, name)):
            if name in CONSTRUCTOR_SETTINGS:
                warnings.warn(f"Assigning `{name}` does not change a built model: pass it to the constructor.", stacklevel=3)
            elif name == "use_masking" and self._collector.is_running:
                warnings.warn("The new `use_masking` applies to training from the next learn() call on.", stacklevel=3)

    def _configure_components(self) -> None:
        self._actor.config = self._config
        self._actor.actions = self._replay.action_encoding = self.policy.action_encoding
        self.policy.mask_state = self._mask_state
        self.policy.encoder = self._encoder
        self._collector.history = self._encoder.history
        self._learners.configure(self._get_learner_options())
        self._configure_replay(self._replay, self._config)

    def _configure_replay(self, replay: Replay, config: DQNConfig) -> None:
        buffers.configure_replay(replay, config, self.prioritized_replay_beta, self._encoder)

    def _get_learner_options(self) -> LearnerOptions:
        return LearnerOptions(self._config.batch_size, self._config.accelerate, self._config.bfloat16, self.verbose)

    def _adopt_optimizer_rate(self) -> None:
        """A rate that a script has written into the optimizer becomes the constant ``learning_rate``."""
        rate = learning_rates.get_external_rate(self.policy.optimizer)
        if rate is not None:
            self._change_settings(learning_rate=rate, learning_rate_decay=False)

    @property
    def prioritized_replay_beta(self) -> float:
        """The current exponent on importance weights."""
        return 1.0 - (1.0 - self._config.prioritized_replay_beta0) * self._current_progress_remaining

    # The replay buffer

    def _create_buffer(self) -> ReplayBuffer:
        return buffers.create_buffer(self._config, self.observation_space, self.action_space, self.device, self.env)

    def _set_buffer(self, buffer: ReplayBuffer) -> None:
        self._replay = wrap_buffer(buffer)
        vars(self)["replay_buffer"] = buffer

    def _assign_buffer(self, buffer: ReplayBuffer | None) -> None:
        """None, which scripts assign to free memory, gives an empty buffer. The offline dataset is kept."""
        if buffer is self.replay_buffer:
            return
        config = self._config
        if buffer is None:
            buffer = self._create_buffer()
            replay = wrap_buffer(buffer)
        else:
            replay = wrap_buffer(buffer)
            config = config.replace(**buffers.read_buffer_settings(replay, config))
        self._configure_replay(replay, config)
        transfer_dataset(self._replay, replay)
        self._set_config(config)
        self._set_buffer(buffer)
        self._configure_components()

    def _finish_updates(self) -> None:
        """Wait for the updates that a device is still running."""
        if learner := self._learners.learner:
            learner.finish_updates()
            learner.record_metrics(self.logger)

    # Files

    def _excluded_save_params(self) -> list[str]:
        components = ["_config", "_actor", "_collector", "_encoder", "_learners", "_replay", *SAVED_COMPONENTS]
        return [*super()._excluded_save_params(), *components, "_is_offline", "_online_progress", "_n_train_calls"]

    def get_attributes(self) -> dict[str, Any]:
        """Return the model's attributes as ``save`` writes them, along with those that it excludes."""
        self._finish_updates()
        self._adopt_optimizer_rate()
        states = {name.removeprefix("_"): getattr(self, name).state_dict() for name in SAVED_COMPONENTS}
        return vars(self) | dict(
            format_version=files.FORMAT_VERSION, _component_states=states, _saved_overrides_train=self._overrides_train()
        )

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        states = vars(self).pop("_component_states")
        for name in SAVED_COMPONENTS:
            getattr(self, name).load_state_dict(states[name.removeprefix("_")])

    def save(self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Like ``DQN.save``, but the file at ``path`` is replaced atomically."""
        vars(self).update(self.get_attributes())
        with files.atomic_write(path, "zip") as file:
            super().save(file, exclude, include)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Like ``DQN.save_replay_buffer``, but the file at ``path`` is replaced atomically."""
        self._finish_updates()
        with files.atomic_write(path, "pkl") as file:
            super().save_replay_buffer(file)

    @classmethod
    @th.inference_mode(False)  # tensors made in that mode could never be trained
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | VectorEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Like ``DQN.load``. ``kwargs`` override saved settings, and are validated as the constructor's are."""
        data, parameters, variables = model_io.read_model(path, "cpu", custom_objects, print_system_info)
        changes, other_attributes = model_io.split_overrides(data, custom_objects or {}, kwargs)
        if env is not None:
            env = cls._wrap_env(env, data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            if env.num_envs != data["n_envs"]:
                changes["n_envs"] = env.num_envs
            if force_reset or "n_envs" in changes:
                other_attributes["_last_obs"] = None
        model = cls(policy=data["policy_class"], env=env or data.get("env"), device=device, _init_setup_model=False)  # type: ignore[call-arg, arg-type]
        model._set_attributes(data | other_attributes)
        model._load_config(data, changes)
        model.n_envs = model._config.context.n_envs
        model._setup_model()
        # A script may have assigned its own schedules.
        for name, settings in (("lr_schedule", LEARNING_RATE_SETTINGS), ("exploration_schedule", EXPLORATION_SETTINGS)):
            if name in data and not (changes.keys() & settings or name in (custom_objects or {})):
                setattr(model, name, data[name])
        if changes.keys() & LEARNING_RATE_SETTINGS:
            learning_rates.clear_explicit_flag(parameters.get("policy.optimizer", {}))
        model.set_parameters(parameters, device=device)
        for name, variable in variables.items():
            recursive_setattr(model, f"{name}.data", variable.data.to(model.device))
        return model

    @th.inference_mode(False)
    def set_parameters(
        self, load_path_or_dict: PathOrFile | dict[str, Any], exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Like ``DQN.set_parameters``, but an error leaves the model unchanged."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = model_io.read_parameters(parameters, self.device if device == "auto" else device)
        # Torch adopts an optimizer's state without a copy, so two models would share it.
        parameters = copy.deepcopy(parameters)
        model_io.drop_target_parameters(parameters, self.policy)
        previous: Any = copy.deepcopy(self.get_parameters())
        try:
            super().set_parameters(parameters, exact_match, device)
        except Exception:
            super().set_parameters(previous)
            raise
        finally:
            self._learners.rebind_parameters()
        self._adopt_optimizer_rate()
        is_explicit = not self._config.learning_rate_decay
        if learning_rates.is_explicit(self.policy.optimizer) and not is_explicit:
            warnings.warn("The learning rate in the parameters is not applied: assign `learning_rate`.", stacklevel=3)
        learning_rates.adopt_rate(self.policy.optimizer, is_explicit)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """
        Like ``DQN.load_replay_buffer``. One of SB3's buffers is converted; one that does not fit the model is rejected.

        :param truncate_last_traj: Whether the last stored episode has ended, or is continued by the next step
        """
        buffer: Any = model_io.read_buffer(path, self.observation_space, self.action_space, self.n_envs)
        if type(buffer) in SB3_BUFFERS and isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            buffer = copy_transitions(buffer, self._create_buffer())  # type: ignore[arg-type]
        if isinstance(buffer, HerReplayBuffer):
            buffer.set_env(buffers.require_env(self.env))
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        if buffer.n_envs != self.n_envs:  # it holds only an offline dataset
            dataset = buffer.offline_dataset
            buffer = self._create_buffer()
            buffer.offline_dataset = dataset
        if vars(buffer).get("max_capacity") and self._config.buffer_size == self._config.max_buffer_size:
            buffer.max_capacity = self._config.buffer_size
        buffer.device = self.device
        replay = wrap_buffer(buffer)
        transfer_dataset(self._replay, replay)
        self._configure_replay(replay, self._config)
        if truncate_last_traj:
            replay.mark_discontinuity()
        self._set_buffer(buffer)
        self._configure_components()


class _Assignment:
    """Intercepts assignments to a setting or the buffer. It has no ``__get__``, so reads use the instance's dict."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: BaseDQN, value: Any) -> None:
        if not hasattr(model, "_replay"):  # _setup_model() will validate it
            vars(model)[ATTRIBUTES.get(self.name, self.name)] = value
        elif self.name == "replay_buffer":
            model._assign_buffer(value)
        else:
            model._change_settings(**{self.name: value})

    def __delete__(self, model: BaseDQN) -> None:
        self.__set__(model, None)


for _name, _attribute in (ATTRIBUTES | dict(replay_buffer="replay_buffer")).items():
    setattr(BaseDQN, _attribute, _Assignment(_name))
