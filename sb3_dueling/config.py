"""The hyperparameters: their validation and their defaults. A default depends on values, never on what was passed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_dueling import td, validation
from sb3_dueling.replay import PrioritizedReplayBuffer

INITIAL_BUFFER_SIZE = 30_000
MAX_BUFFER_SIZE = 1_000_000
DQN_TARGET_UPDATE_INTERVAL = 10_000
MAX_HISTORY_LENGTH = 1024

EXPLORATION_SETTINGS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
LEARNING_RATE_SETTINGS = ("learning_rate", "learning_rate_decay")
# The attributes of PrioritizedReplayBuffer, and the settings that they mirror.
BUFFER_SETTINGS = dict(
    gamma="gamma",
    n_steps="n_steps",
    cut_traces="cut_traces",
    prioritized="prioritized_replay",
    alpha="prioritized_replay_alpha",
    eps="prioritized_replay_eps",
    compress_frames="compress_frames",
)
# These are used once, to build a component, so an assignment cannot apply.
CONSTRUCTOR_SETTINGS = (
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "optimize_memory_usage",
    "stats_window_size",
    "policy_kwargs",
)


class DefaultsContext(NamedTuple):
    """What the defaults depend on, besides other settings."""

    n_envs: int
    uses_images: bool
    overrides_train: bool = False
    is_self_play: bool = False


SettingValues = Mapping[str, Any]


def _make_default_getter(
    default: object, image_default: object = None, self_play_default: object = None
) -> Callable[[SettingValues, DefaultsContext], Any]:
    """
    :param default: A value, or a function of the earlier fields' values and the ``DefaultsContext``
    :param image_default: It takes precedence over ``self_play_default``
    """

    def get_default(values: SettingValues, context: DefaultsContext) -> object:
        if context.uses_images and image_default is not None:
            return image_default
        if context.is_self_play and self_play_default is not None:
            return self_play_default
        return default(values, context) if callable(default) else default

    return get_default


def _make_field(
    check: validation.Check, default: object = None, *, depends_on: tuple[str, ...] = (), **defaults: object
) -> Any:
    """
    :param depends_on: The settings whose change makes ``replace`` recompute this one, if it has its default value
    :param defaults: Further arguments of ``_make_default_getter``
    """
    return field(metadata=dict(check=check, get_default=_make_default_getter(default, **defaults), depends_on=depends_on))


# A game has far more states than training samples, so more updates would overfit them.
_get_timesteps_per_update = _make_default_getter(4, image_default=4, self_play_default=32)
_get_context_gamma = _make_default_getter(0.99, self_play_default=0.95)


def _has_prioritized_buffer(values: SettingValues, context: DefaultsContext) -> bool:
    return issubclass(values["replay_buffer_class"] or PrioritizedReplayBuffer, PrioritizedReplayBuffer)


def _has_default_learning_rate(values: SettingValues, context: DefaultsContext) -> bool:
    return bool(values["learning_rate"] == _FIELDS["learning_rate"]["get_default"](values, context))


def _has_default_exploration_schedule(values: SettingValues, context: DefaultsContext) -> bool:
    return values["exploration_fraction"] is None


def _get_default_buffer_size(values: SettingValues, context: DefaultsContext) -> int:
    return INITIAL_BUFFER_SIZE if _has_prioritized_buffer(values, context) and not context.uses_images else MAX_BUFFER_SIZE


def _get_default_max_buffer_size(values: SettingValues, context: DefaultsContext) -> int:
    return MAX_BUFFER_SIZE if values["buffer_size"] == _get_default_buffer_size(values, context) else values["buffer_size"]


def _get_default_tau(values: SettingValues, context: DefaultsContext) -> float:
    if values["target_update_interval"] is not None:
        return 1.0
    return 0.03 if context.uses_images else 0.06


def _get_default_gradient_steps(values: SettingValues, context: DefaultsContext) -> int:
    frequency, unit = values["train_freq"]
    if unit == TrainFrequencyUnit.EPISODE:
        return -1
    return max(round(frequency * context.n_envs / _get_timesteps_per_update(values, context)), 1)


def _get_default_gamma(values: SettingValues, context: DefaultsContext) -> float:
    return values["replay_buffer_kwargs"].get("gamma", _get_context_gamma(values, context))


def _get_default_n_steps(values: SettingValues, context: DefaultsContext) -> int:
    if issubclass(values["replay_buffer_class"] or PrioritizedReplayBuffer, NStepReplayBuffer):
        return values["replay_buffer_kwargs"].get("n_steps", 3)
    if context.is_self_play:  # a longer return would count the random moves of both players
        return 1
    # A train() that was written for DQN may ignore the discounts of n-step samples.
    return 3 if _has_prioritized_buffer(values, context) and not context.overrides_train else 1


@dataclass(frozen=True)
class DQNConfig:
    """Validated hyperparameters, with all defaults filled in. ``DuelingDoubleDQN`` documents the fields."""

    context: DefaultsContext
    learning_rate: float | Schedule = _make_field(
        validation.check_learning_rate, 2e-3, image_default=1e-3, self_play_default=6e-3
    )
    learning_rate_decay: bool = _make_field(validation.check_bool, _has_default_learning_rate, depends_on=("learning_rate",))
    replay_buffer_class: type[ReplayBuffer] | None = _make_field(
        validation.make_optional_check(validation.make_subclass_check(ReplayBuffer))
    )
    replay_buffer_kwargs: dict[str, Any] = _make_field(validation.check_kwargs)
    optimize_memory_usage: bool = _make_field(validation.check_bool, False)
    buffer_size: int = _make_field(
        validation.make_integer_check(1), _get_default_buffer_size, depends_on=("replay_buffer_class",)
    )
    max_buffer_size: int = _make_field(
        validation.make_integer_check(1), _get_default_max_buffer_size, depends_on=("buffer_size",)
    )
    learning_starts: int = _make_field(validation.make_integer_check(0), 100, image_default=500)
    batch_size: int = _make_field(validation.make_integer_check(1), 64, image_default=32, self_play_default=128)
    target_update_interval: int | None = _make_field(validation.make_optional_check(validation.make_integer_check(1)))
    tau: float = _make_field(validation.check_fraction, _get_default_tau, depends_on=("target_update_interval",))
    gamma: float = _make_field(validation.check_fraction, _get_default_gamma)
    train_freq: TrainFreq = _make_field(validation.check_train_freq, 8, image_default=4, self_play_default=32)
    gradient_steps: int = _make_field(validation.make_integer_check(-1), _get_default_gradient_steps, depends_on=("n_envs",))
    n_steps: int = _make_field(
        validation.make_integer_check(1), _get_default_n_steps, depends_on=("replay_buffer_class", "overrides_train")
    )
    exploration_fraction: float | None = _make_field(validation.make_optional_check(validation.check_non_negative))
    exploration_initial_eps: float = _make_field(validation.check_fraction, 1.0)
    # Greedy self-play repeats a few games, and has no examples of the moves that lose.
    exploration_final_eps: float = _make_field(validation.check_fraction, 0.01, self_play_default=0.4)
    exploration_max_hold: int = _make_field(validation.make_integer_check(1, 1_000_000), 1)
    exploration_round_robin: bool = _make_field(validation.check_bool, True, image_default=False)
    exploration_per_episode: bool = _make_field(
        validation.check_bool, _has_default_exploration_schedule, self_play_default=False, depends_on=("exploration_fraction",)
    )
    max_grad_norm: float = _make_field(validation.make_number_check("a number above 0", lambda x: x > 0), 10)
    stats_window_size: int = _make_field(validation.make_integer_check(1), 100)
    policy_kwargs: dict[str, Any] = _make_field(validation.check_kwargs)
    seed: int | None = _make_field(validation.make_optional_check(validation.make_integer_check(0, 2**32 - 1)))
    td_target: str = _make_field(validation.make_choice_check(*td.TD_TARGETS), "double")
    advantage_learning: float = _make_field(validation.make_number_check("a number in [0, 1)", lambda x: 0 <= x < 1), 0.0)
    loss: str = _make_field(validation.make_choice_check(*td.LOSSES), "mse")
    scale_rewards: bool = _make_field(validation.check_bool, True)
    cut_traces: bool = _make_field(validation.check_bool, _has_prioritized_buffer, depends_on=("replay_buffer_class",))
    prioritized_replay: bool = _make_field(validation.check_bool, _has_prioritized_buffer, depends_on=("replay_buffer_class",))
    prioritized_replay_alpha: float = _make_field(validation.check_fraction, 0.9, image_default=0.5)
    prioritized_replay_beta0: float = _make_field(validation.check_fraction, 1.0)
    prioritized_replay_eps: float = _make_field(validation.check_non_negative, 0.1, image_default=0.01)
    cql_weight: float = _make_field(validation.check_non_negative, 0.1)
    history_length: int = _make_field(validation.make_integer_check(1, MAX_HISTORY_LENGTH), 1)
    compress_frames: bool = _make_field(validation.check_bool, False)
    bfloat16: bool = _make_field(validation.check_bool, False)
    use_masking: bool = _make_field(validation.check_bool, True)
    accelerate: bool = _make_field(validation.check_bool, True)

    @classmethod
    def resolve(cls, arguments: SettingValues, context: DefaultsContext) -> Self:
        """Validate the settings among ``arguments``. One that is missing or None gets its default."""
        values: dict[str, Any] = {}
        for name, metadata in _FIELDS.items():
            value = arguments.get(name)
            values[name] = metadata["check"](name, metadata["get_default"](values, context) if value is None else value)
        # With tau=1 after every gradient step, the target network would always equal the online one.
        if values["tau"] == 1 and values["target_update_interval"] is None:
            values["target_update_interval"] = DQN_TARGET_UPDATE_INTERVAL
        return cls(context, **values)

    def __post_init__(self) -> None:
        if self.context.n_envs > 1 and self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            requirement = f"counted in steps, as there are {self.context.n_envs} envs"
            validation.raise_invalid_value("train_freq", (self.train_freq.frequency, "episode"), requirement)
        if self.learning_rate_decay and callable(self.learning_rate):
            validation.raise_invalid_value("learning_rate_decay", True, "False, as `learning_rate` is a schedule")
        if self.max_buffer_size < self.buffer_size:
            requirement = f"at least `buffer_size={self.buffer_size}`"
            validation.raise_invalid_value("max_buffer_size", self.max_buffer_size, requirement)
        # The oldest history_length - 1 rows of a full buffer cannot be sampled.
        min_buffer_size = 2 * self.history_length * self.context.n_envs
        if self.history_length > 1 and self.buffer_size < min_buffer_size:
            requirement = f"at least {min_buffer_size} with `history_length={self.history_length}`"
            validation.raise_invalid_value("buffer_size", self.buffer_size, requirement)
        if _has_prioritized_buffer(vars(self), self.context):
            for key, name in (BUFFER_SETTINGS | dict(beta="prioritized_replay_beta0")).items():
                if key in self.replay_buffer_kwargs:
                    requirement = f"without {key!r}: pass `{name}` to the model instead"
                    validation.raise_invalid_value("replay_buffer_kwargs", self.replay_buffer_kwargs, requirement)
        elif self.max_buffer_size != self.buffer_size:
            requirement = f"`buffer_size={self.buffer_size}`, as only a PrioritizedReplayBuffer can grow"
            validation.raise_invalid_value("max_buffer_size", self.max_buffer_size, requirement)
        if self.replay_buffer_class in (None, PrioritizedReplayBuffer):
            validation.check_keys("replay_buffer_kwargs", self.replay_buffer_kwargs, {"handle_timeout_termination"})

    def replace(self, **changes: Any) -> Self:
        """Apply ``changes``, which may include fields of the context. Dependent defaults are recomputed."""
        context = self.context._replace(**{name: changes[name] for name in changes.keys() & DefaultsContext._fields})
        dependents = [name for name, metadata in _FIELDS.items() if changes.keys() & metadata["depends_on"]]
        unset = dict.fromkeys(filter(self.is_default, dependents))
        if "tau" in changes and (self.tau, self.target_update_interval) == (1, DQN_TARGET_UPDATE_INTERVAL):
            unset["target_update_interval"] = None  # resolve() derives this pair from tau alone
        config = self.resolve(self.to_dict() | unset | changes, context)
        if config.history_length != self.history_length:
            requirement = f"{self.history_length}, which the network was built for. For another length, create a new model"
            validation.raise_invalid_value("history_length", config.history_length, requirement)
        return config

    def is_default(self, name: str) -> bool:
        check: Callable = _FIELDS[name]["check"]
        return bool(getattr(self, name) == check(name, _FIELDS[name]["get_default"](vars(self), self.context)))

    def find_non_default_settings(self) -> list[str]:
        return [name for name in SETTINGS if not self.is_default(name)]

    def format(self, architecture: SettingValues) -> str:
        """Return the settings as keyword arguments, with ``architecture`` instead of ``policy_kwargs``."""
        values = self.to_dict() | dict(architecture, train_freq=(self.train_freq.frequency, self.train_freq.unit.value))
        del values["policy_kwargs"]
        return ", ".join(f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in values.items())

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}


_FIELDS = {setting.name: setting.metadata for setting in fields(DQNConfig) if setting.metadata}
SETTINGS = tuple(_FIELDS)
# The model's attribute for each setting. SB3 keeps one of them private.
ATTRIBUTES = {name: name for name in SETTINGS} | dict(stats_window_size="_stats_window_size")


def read_settings(attributes: SettingValues) -> dict[str, Any]:
    """Return the settings among the attributes of a live or a saved model."""
    return {name: attributes[attribute] for name, attribute in ATTRIBUTES.items()}
