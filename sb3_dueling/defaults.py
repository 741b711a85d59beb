"""The schedule classes under the names by which files of formats 1 to 3 refer to them."""

from stable_baselines3.common.utils import LinearSchedule

from sb3_dueling.schedules import InverseSqrtSchedule as ByAge
from sb3_dueling.schedules import LostSchedule

__all__ = ["ByAge", "DecayInEachCall", "LostSchedule"]


class DecayInEachCall(LinearSchedule):
    """Formats 1 and 2. The migration replaces it."""
