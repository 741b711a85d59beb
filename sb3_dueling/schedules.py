"""The schedules of the learning rate and ε. The default ones depend on the model's lifetime timesteps."""

import math

from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_dueling.config import DQNConfig

DECAY_TIMESTEPS = 20_000
# Until the buffer holds this many transitions, the decaying learning rate is lower in proportion.
# A few transitions, such as those right after load(), must not undo earlier training.
RAMP_UP_TRANSITIONS = 2_000
# At a progress of exactly 1, SB3's schedule divides by an exploration_fraction of 0.
MAX_PROGRESS = math.nextafter(1.0, 0.0)


class InverseSqrtSchedule:
    """
    Decays from ``start`` to ``end`` over each ``learn()`` call, and starts lower the more timesteps the model has taken.
    So a loop of short calls and a call that is stopped early both get a schedule that matches their actual timesteps.
    """

    def __init__(self, start: float, end: float, power: float) -> None:
        self.start = start
        self.end = end
        self.power = power

    def __call__(self, call_progress_remaining: float, lifetime_timesteps: int = 0) -> float:
        factor = call_progress_remaining / math.sqrt(1 + lifetime_timesteps / DECAY_TIMESTEPS)
        return self.end + (self.start - self.end) * factor**self.power

    def __repr__(self) -> str:
        return f"InverseSqrtSchedule(start={self.start}, end={self.end}, power={self.power})"


class LostSchedule:
    """A placeholder for a function that another version of Python has saved. The model can predict with it, but not train."""

    def __call__(self, progress_remaining: float) -> float:
        return 0.0


def make_lr_schedule(config: DQNConfig) -> FloatSchedule:
    if config.learning_rate_decay and not callable(config.learning_rate):
        return FloatSchedule(InverseSqrtSchedule(config.learning_rate, 0.0, 1))
    return FloatSchedule(config.learning_rate)


def make_exploration_schedule(config: DQNConfig) -> Schedule:
    if config.exploration_fraction is None:
        return InverseSqrtSchedule(config.exploration_initial_eps, config.exploration_final_eps, 2)
    return LinearSchedule(config.exploration_initial_eps, config.exploration_final_eps, config.exploration_fraction)


def unwrap_schedule(schedule: Schedule) -> Schedule:
    return schedule.value_schedule if type(schedule) is FloatSchedule else schedule


class Scheduler:
    """Evaluates the schedules, and owns the counters that they need beyond SB3's."""

    def __init__(self) -> None:
        self.lifetime_timesteps = 0  # unlike num_timesteps, no learn() call resets it
        self.call_length = 0  # total_timesteps of the latest learn() call
        self.n_offline_updates = 0
        self.exploration_rate = 0.0  # the last scheduled value

    def _get_call_progress_remaining(self, remaining_steps: float) -> float:
        """Unlike SB3's progress, this starts at 1 in a call with ``reset_num_timesteps=False``."""
        if remaining_steps <= 0:
            return 0.0
        return 1.0 if remaining_steps >= self.call_length else remaining_steps / self.call_length

    def update_exploration_rate(self, schedule: Schedule, progress_remaining: float, remaining_steps: float) -> float:
        if type(schedule) is InverseSqrtSchedule:
            self.exploration_rate = schedule(self._get_call_progress_remaining(remaining_steps), self.lifetime_timesteps)
        elif type(schedule) is LostSchedule:
            raise ValueError("Another version of Python saved this model's `exploration_schedule`. To train, assign it again.")
        else:
            self.exploration_rate = float(schedule(min(progress_remaining, MAX_PROGRESS)))
        return self.exploration_rate

    def compute_learning_rate(
        self,
        lr_schedule: Schedule,
        progress_remaining: float,
        remaining_steps: float | None,
        rollout_steps: int | None,
        n_stored: float,
    ) -> float:
        """
        :param remaining_steps: In the latest ``learn()`` call; None during offline training
        :param rollout_steps: The timesteps of a rollout; None outside ``learn()``
        :param n_stored: The transitions in the replay buffer; infinity if it is full
        """
        schedule = unwrap_schedule(lr_schedule)
        if type(schedule) is LostSchedule:
            raise ValueError("Another version of Python saved this model's `learning_rate`. To train, assign it again.")
        if type(schedule) is not InverseSqrtSchedule:
            return float(lr_schedule(progress_remaining))
        if remaining_steps is None:
            return schedule(progress_remaining, self.lifetime_timesteps)
        # The lower bound keeps the rate above 0 for the last update of a call, and for updates outside any call.
        rollout_fraction = 1 if rollout_steps is None else min(rollout_steps / self.call_length, 1)
        rate = schedule(max(self._get_call_progress_remaining(remaining_steps), rollout_fraction / 2), self.lifetime_timesteps)
        return rate * min(n_stored / RAMP_UP_TRANSITIONS, 1)

    def state_dict(self) -> dict[str, float]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)
