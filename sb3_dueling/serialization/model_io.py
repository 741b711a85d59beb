"""Reads saved models and buffers. An invalid file is rejected before the model changes."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import TensorDict

from sb3_dueling.config import SETTINGS
from sb3_dueling.policies import DuelingDQNPolicy
from sb3_dueling.schedules import LostSchedule
from sb3_dueling.serialization import bytecode, files
from sb3_dueling.serialization.files import PathOrFile
from sb3_dueling.serialization.migrations import migrate_model

DERIVED_SCHEDULES = {"lr_schedule", "exploration_schedule"}


def _make_placeholder(name: str, lost_value: object) -> LostSchedule:
    """Return a placeholder for a schedule, which ``predict`` does not need. Raise for any other attribute."""
    if name == "learning_rate" or name in DERIVED_SCHEDULES:
        return LostSchedule()
    raise ValueError(
        f"The model's `{name}={lost_value}` {bytecode.INCOMPATIBLE_CODE_MESSAGE}. "
        "Define its classes in your script before you load it, "
        f"or pass the complete value again: `custom_objects=dict({name}=...)`."
    )


def read_model(
    path: PathOrFile,
    device: th.device | str,
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    replace_lost_value: Callable[[str, object], object] = _make_placeholder,
) -> tuple[dict[str, Any], dict[str, Any], TensorDict]:
    """Return the model's attributes in the current format, its parameters, and any further tensors of a subclass."""
    replacements = dict(custom_objects or {})
    with _open_archive(path) as archive:
        if not _read_version(archive):
            raise ValueError(
                f"`path={path}` was not saved by DuelingDoubleDQN. Load a plain DQN's model with stable_baselines3.DQN.load()."
            )
        # load() applies a setting as a change from its saved value, so only one that needs unpickling is replaced here.
        for name, entry in json.loads(archive.read("data")).items():
            if name in SETTINGS and not (isinstance(entry, dict) and ":serialized:" in entry):
                replacements.pop(name, None)
        code_attributes = bytecode.load_code_attributes(archive, skipped_names=replacements)
    replacements |= {
        name: replace_lost_value(name, value) if bytecode.contains_lost_function(value) else value
        for name, value in code_attributes.items()
    }
    data, parameters, variables = _load_archive(path, True, replacements, device, print_system_info=print_system_info)
    assert data is not None
    variables = {name: variable for name, variable in (variables or {}).items() if variable is not None}
    return migrate_model(data), parameters, variables


def _load_archive(
    path: PathOrFile, *args: Any, **kwargs: Any
) -> tuple[dict[str, Any] | None, dict[str, Any], TensorDict | None]:
    """Call ``load_from_zip_file`` with NumPy scalars allowed: a learning rate may be one, and torch rejects them."""
    scalar_globals = [np.float64(0).__reduce__()[0], np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType]
    with th.serialization.safe_globals(scalar_globals):  # type: ignore[arg-type]
        return load_from_zip_file(path, *args, **kwargs)


def drop_target_parameters(parameters: dict[str, Any], policy: DuelingDQNPolicy) -> None:
    """Convert the state of an optimizer over ``policy.parameters()`` to one over the online network, as ``DQN.load`` does."""
    groups = parameters.get("policy.optimizer", {}).get("param_groups", [])
    if len(groups) == 1 and len(groups[0]["params"]) == len(list(policy.parameters())):
        groups[0]["params"] = groups[0]["params"][: len(policy.optimizer.param_groups[0]["params"])]


def read_parameters(path: PathOrFile, device: th.device | str) -> dict[str, Any]:
    with _open_archive(path) as archive:
        _read_version(archive)
    return _load_archive(path, load_data=False, device=device)[1]


def split_overrides(
    data: dict[str, Any], custom_objects: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that a call of ``load`` changes, and the other attributes that it overrides."""
    for name in kwargs.keys() - SETTINGS - (data.keys() - DERIVED_SCHEDULES):
        setting_names = ", ".join(SETTINGS)
        raise ValueError(f"`{name}={kwargs[name]!r}` is not a setting that load() can override. These are: {setting_names}.")
    if kwargs.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
        raise ValueError(f"`policy_kwargs={kwargs['policy_kwargs']}` must be the saved ones, {data['policy_kwargs']}.")
    changes = {name: value for name, value in (custom_objects | kwargs).items() if name in (*SETTINGS, "n_envs")}
    return changes, {name: value for name, value in kwargs.items() if name not in changes}


def read_buffer(path: PathOrFile, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int) -> ReplayBuffer:
    try:
        buffer = load_from_pkl(path)
    except (EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"`path={path}` is truncated, or is not a replay buffer: {error}") from error
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"`path={path}` holds a {type(buffer).__name__}, not a replay buffer.")
    if getattr(buffer, "offline_dataset", None) is not None and not buffer.size():
        n_envs = buffer.n_envs  # an offline dataset is valid for any n_envs
    for name, expected in dict(observation_space=observation_space, action_space=action_space, n_envs=n_envs).items():
        if getattr(buffer, name) != expected:
            raise ValueError(f"The replay buffer in {path} has `{name}={getattr(buffer, name)}`, and the model {expected}.")
    return buffer


@contextmanager
def _open_archive(path: PathOrFile) -> Iterator[zipfile.ZipFile]:
    """Yield the open archive. Raise ``ValueError`` if it is truncated or corrupt."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            # The weights are zip files too, so a truncated file may still open, as one of those.
            if "_stable_baselines3_version" not in archive.namelist():
                raise zipfile.BadZipFile("it has no member _stable_baselines3_version")
            yield archive
    except zipfile.BadZipFile as error:
        raise ValueError(f"`path={path}` is truncated, or is not a saved model: {error}") from error
    finally:
        if file is not path:
            file.close()


def _read_version(archive: zipfile.ZipFile) -> int:
    """Return the format version, or 0 for another algorithm's model. Reject a newer format without unpickling."""
    data = json.loads(archive.read("data")) if "data" in archive.namelist() else {}
    version = data.get("format_version", 0)
    files.check_version(version, "model")
    return version
