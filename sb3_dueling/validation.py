"""Each check takes a setting's name and value, and returns the normalized value or raises a ``ValueError`` that names both."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

type Check[Value] = Callable[[str, object], Value]


def raise_invalid_value(name: str, value: object, requirement: str) -> NoReturn:
    raise ValueError(f"`{name}={value!r}` is not allowed: it must be {requirement}.")


def _parse_float(value: Any) -> float:
    """YAML parses ``5e-3`` as a string. A non-numeric value becomes NaN, which fails every comparison."""
    try:
        return math.nan if isinstance(value, bool | np.bool_) else float(value)
    except (TypeError, ValueError):
        return math.nan


def make_number_check(requirement: str, is_valid: Callable[[float], bool]) -> Check[float]:
    def check(name: str, value: object) -> float:
        number = _parse_float(value)
        if not is_valid(number):
            raise_invalid_value(name, value, requirement)
        return number

    return check


def make_integer_check(minimum: int, maximum: float = math.inf) -> Check[int]:
    requirement = f"an integer, {minimum} or more" if maximum == math.inf else f"an integer from {minimum} to {maximum}"
    check_integer = make_number_check(requirement, lambda number: number.is_integer() and minimum <= number <= maximum)
    return lambda name, value: int(check_integer(name, value))


def check_timesteps(name: str, value: object) -> int:
    """A fraction is rounded up, as DQN's loop does in effect. Infinity is for a run that a callback stops."""
    count = make_number_check("a number, 0 or more", lambda number: number >= 0)(name, value)
    return math.ceil(count) if count < math.inf else count  # type: ignore[return-value]  # SB3 annotates an int


def make_choice_check[Option](*options: Option) -> Check[Option]:
    def check(name: str, value: object) -> Option:
        if not isinstance(value, str | bool) or value not in options:
            raise_invalid_value(name, value, "one of " + ", ".join(map(repr, options)))
        return options[options.index(value)]

    return check


def make_optional_check[Value](check: Check[Value]) -> Check[Value | None]:
    return lambda name, value: None if value is None else check(name, value)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise_invalid_value(name, value, "True or False")
    return bool(value)


def check_layer_sizes(name: str, value: object) -> list[int]:
    if not isinstance(value, list | tuple | np.ndarray):
        raise_invalid_value(name, value, "a list of layer sizes, such as [64, 64]")
    return [make_integer_check(1)(f"{name}[{index}]", size) for index, size in enumerate(value)]


def check_learning_rate(name: str, value: object) -> float | Schedule:
    if callable(value):
        check_non_negative(f"{name}(1.0)", value(1.0))
        return value
    return make_number_check("a finite number, 0 or more, or a schedule", lambda number: 0 <= number < math.inf)(name, value)


def check_train_freq(name: str, value: object) -> TrainFreq:
    pair = value if isinstance(value, list | tuple) else (value, "step")
    if len(pair) != 2 or getattr(pair[1], "value", pair[1]) not in ("step", "episode"):
        raise_invalid_value(name, value, 'a number of steps, (n, "step") or (n, "episode")')
    return TrainFreq(make_integer_check(1)(name, pair[0]), TrainFrequencyUnit(pair[1]))


def make_subclass_check(base: type) -> Check[type]:
    def check(name: str, value: object) -> type:
        if not (isinstance(value, type) and issubclass(value, base)):
            raise_invalid_value(name, value, f"a subclass of {base.__name__}")
        return value

    return check


def check_kwargs(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise_invalid_value(name, value, "a dict")
    return dict(value or {})  # a copy, since SB3 mutates it


def check_keys(name: str, value: Mapping[str, object], valid_keys: Collection[str]) -> None:
    for key in value.keys() - valid_keys:
        raise_invalid_value(
            name, value, f"without the unknown key {key!r}; the valid keys are {', '.join(sorted(valid_keys))}"
        )


check_fraction = make_number_check("a number from 0 to 1", lambda number: 0 <= number <= 1)
check_non_negative = make_number_check("a finite number, 0 or more", lambda number: 0 <= number < math.inf)
