"""The contents and layout of a checkpoint: a directory that gets its final name once all of its files are complete."""

import json
import pickle
import pickletools
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Collection
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import cloudpickle
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling.config import DQNConfig
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.replay import PrioritizedReplayBuffer
from sb3_dueling.serialization import bytecode, files, generators, identity, migrations, model_io

MODEL_FILENAME = "model.zip"
BUFFER_FILENAME = "replay_buffer.pkl"
NORMALIZER_FILENAME = "vecnormalize.pkl"
STATE_FILENAME = "state.pkl"
MANIFEST_FILENAME = "manifest.json"
_NAME_PATTERN = re.compile(r"checkpoint_(\d+)_\d+_steps")
_CALLS_DIRECTORY_NAME = "finished_calls"
_EVALUATIONS_FILENAME = "evaluations.pkl"
_PARTIAL_NAME = ".checkpoint.partial"
# A resumed run takes everything else from the saved model.
_PROCESS_ATTRIBUTES = ("verbose", "tensorboard_log", "start_time", "action_space", "_last_obs", "_last_original_obs")
type CallKind = Literal["skipped", "interrupted", "continued"]


def list_checkpoints(save_path: Path) -> list[Path]:
    """Return the checkpoint directories in ``save_path``, oldest first."""
    return sorted(
        (path for path in save_path.glob("checkpoint_*") if _NAME_PATTERN.fullmatch(path.name)), key=_get_checkpoint_number
    )


def _get_checkpoint_number(directory: Path) -> int:
    return int(directory.name.split("_")[1])


def find_latest_valid_checkpoint(save_path: Path) -> Path:
    for directory in reversed(list_checkpoints(save_path)):
        if not (corruption := _verify_checkpoint(directory)):
            return directory
        warnings.warn(f"{directory} is corrupt, so it is skipped: {corruption}", stacklevel=1)
    raise ValueError(f"`save_path={save_path}` holds no valid checkpoint.")


def _verify_checkpoint(directory: Path) -> str | None:
    """Return a description of the first corruption found, or None if the checkpoint is valid."""
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        version = int(manifest["format_version"])
        if version <= files.FORMAT_VERSION:
            for name, size in manifest["sizes"].items():
                path = directory / name
                checksums = manifest.get("checksums")
                if path.stat().st_size != size or not (
                    _compute_checksum(path) == checksums[name] if checksums else _is_parsable(path)
                ):
                    return f"{name} does not match the manifest"
    except PermissionError:
        raise  # this is not corruption, and a skipped checkpoint will be deleted
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        return repr(error)
    files.check_version(version, "checkpoint")
    return None


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _is_parsable(path: Path) -> bool:
    """Check the structure of a file from release 0.4 or earlier, which has no checksum."""
    if path.name == MODEL_FILENAME:
        with zipfile.ZipFile(path) as archive:
            return "data" in archive.namelist() and archive.testzip() is None
    with path.open("rb") as file:
        for _ in pickletools.genops(file):
            pass
        return not file.read(1)


def write_checkpoint(
    model: DuelingDoubleDQN, save_path: Path, keep: int, callback_state: dict[str, Any], corrupt_checkpoints: Collection[Path]
) -> Path:
    """Add a checkpoint. Of those beyond ``keep``, the ``corrupt_checkpoints`` are deleted first, and then the oldest."""
    checkpoints = list_checkpoints(save_path)
    partial_directory = save_path / _PARTIAL_NAME
    number = _get_checkpoint_number(checkpoints[-1]) + 1 if checkpoints else 1
    directory = save_path / f"checkpoint_{number}_{model.num_timesteps}_steps"
    shutil.rmtree(partial_directory, ignore_errors=True)
    try:
        model.save(partial_directory / MODEL_FILENAME)
        model.save_replay_buffer(partial_directory / BUFFER_FILENAME)
        state = dict(
            model_class=type(model),
            callbacks=callback_state,
            **model.get_collection_state(),
            random=generators.get_state(model),
        )
        for name, content in ((STATE_FILENAME, state), (NORMALIZER_FILENAME, model.get_vec_normalize_env())):
            if content is not None:
                with files.atomic_write(partial_directory / name, "") as file:
                    cloudpickle.dump(content, file)
        sizes = {path.name: path.stat().st_size for path in partial_directory.iterdir()}
        checksums = {name: _compute_checksum(partial_directory / name) for name in sizes}
        with files.atomic_write(partial_directory / MANIFEST_FILENAME, "") as file:
            file.write(json.dumps(dict(format_version=files.FORMAT_VERSION, sizes=sizes, checksums=checksums)).encode())
    except BaseException:
        shutil.rmtree(partial_directory, ignore_errors=True)
        raise
    _move_directory(partial_directory, directory)
    files.sync_directory(save_path)
    deletion_order = sorted(checkpoints, key=lambda checkpoint: checkpoint not in corrupt_checkpoints)
    for checkpoint in deletion_order[: max(len(checkpoints) + 1 - keep, 0)]:
        _delete_checkpoint(checkpoint)
    return directory


def _move_directory(source: Path, destination: Path) -> None:
    """Rename ``source``, or else copy it. An interrupted copy fails verification, so a resume skips it."""
    try:
        source.rename(destination)
    except OSError:
        destination.mkdir()
        for path in source.iterdir():
            files.copy_file(path, destination / path.name)
        files.sync_directory(destination)
        shutil.rmtree(source, ignore_errors=True)


def _delete_checkpoint(directory: Path) -> None:
    try:
        # Renamed first, so that a killed process leaves no incomplete checkpoint.
        shutil.rmtree(directory.rename(directory.with_name(_PARTIAL_NAME)))
    except OSError as error:
        warnings.warn(f"Deleting the old checkpoint {directory} raised {error!r}. The next save will retry.", stacklevel=1)


def _get_call_directory(save_path: Path, call_index: int) -> Path:
    return save_path / _CALLS_DIRECTORY_NAME / str(call_index)


def keep_finished_call(checkpoint: Path, call_index: int) -> None:
    """Copy what a rerun needs from the last checkpoint of a ``learn()`` call, since that will be deleted."""
    if not checkpoint.exists():
        return
    directory = _get_call_directory(checkpoint.parent, call_index)
    shutil.rmtree(directory, ignore_errors=True)
    with files.atomic_write(directory / _EVALUATIONS_FILENAME, "") as file:
        pickle.dump(read_state(checkpoint)["callbacks"]["evaluations"], file)
    for name in (MODEL_FILENAME, NORMALIZER_FILENAME):
        if (checkpoint / name).exists():
            files.copy_file(checkpoint / name, directory / name)
    files.sync_directory(directory)


def restore_finished_call(model: DuelingDoubleDQN, save_path: Path, call_index: int) -> list[dict[str, Any]]:
    """Give ``model`` its state at the end of a call, except for the buffer. Return the records of the ``EvalCallback``s."""
    directory = _get_call_directory(save_path, call_index)
    try:
        contents = _read_model(model, directory)
        evaluations: list[dict[str, Any]] = _unpickle(directory, _EVALUATIONS_FILENAME)
    except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:  # runs before release 0.10 have no such files
        warnings.warn(
            f"The finished call {call_index} returns another call's model, as {directory} raised {error!r}.", stacklevel=1
        )
        return []
    _restore_model(model, *contents)
    return evaluations


def read_state(directory: Path) -> dict[str, Any]:
    return migrations.migrate_checkpoint(_unpickle(directory, STATE_FILENAME))


def _unpickle(directory: Path, name: str) -> Any:
    with zipfile.ZipFile(directory / MODEL_FILENAME) as archive:
        loads = bytecode.loads if bytecode.is_from_other_python(archive) else pickle.loads
    return loads((directory / name).read_bytes())


def _get_script_attribute(model: DuelingDoubleDQN, name: str, lost_value: object) -> object:
    """Return the script's attribute ``name``, to replace a saved one that holds another Python's functions."""
    if identity.to_primitives(vars(model).get(name)) != identity.to_primitives(lost_value):
        raise ValueError(
            f"The run's `{name}={identity.to_primitives(lost_value)}` {bytecode.INCOMPATIBLE_CODE_MESSAGE}. "
            "Finish the run in that version, "
            "or build the model with the same value and pass it the checkpoint callback with `resume=True`."
        )
    return vars(model)[name]


def _read_model(model: DuelingDoubleDQN, directory: Path) -> tuple[dict[str, Any], dict[str, Any], VecNormalize | None]:
    """Return the saved attributes, parameters and normalizer."""
    saved, parameters, _ = model_io.read_model(
        directory / MODEL_FILENAME, model.device, replace_lost_value=partial(_get_script_attribute, model)
    )
    return saved, parameters, _unpickle(directory, NORMALIZER_FILENAME) if (directory / NORMALIZER_FILENAME).exists() else None


def _restore_model(
    model: DuelingDoubleDQN, saved: dict[str, Any], parameters: dict[str, Any], saved_normalizer: VecNormalize | None
) -> None:
    if (normalizer := model.get_vec_normalize_env()) and saved_normalizer:
        statistics = vars(saved_normalizer)
        vars(normalizer).update({name: statistics[name] for name in statistics.keys() & {"obs_rms", "ret_rms"}})
    attributes = {name: value for name, value in saved.items() if name not in identity.IGNORED_SETTINGS + _PROCESS_ATTRIBUTES}
    model.restore_model(attributes, parameters)


def restore_checkpoint(
    model: DuelingDoubleDQN,
    directory: Path,
    setting_names: Collection[str],
    details: identity.Description | None,
    call_kind: CallKind,
) -> dict[str, Any]:
    """
    Load a checkpoint into a model whose ``learn()`` has just reset its env. Return the callbacks' state.

    :param setting_names: The settings that must match. All others take the run's values.
    :param details: The script's ``describe_details``, or None to compare none
    :param call_kind: ``"skipped"`` for a script's first ``learn()`` call if the run had finished it, ``"interrupted"`` for
        the script's call that wrote the checkpoint, or ``"continued"`` for the call of ``resume()``
    """
    state = read_state(directory)
    saved, parameters, saved_normalizer = _read_model(model, directory)
    description = state["callbacks"]["first_call"] if call_kind == "skipped" else state["callbacks"]
    initial_settings = description.get("settings", {})
    initial_details = description.get("details")
    script_config = model.get_config()
    for name, saved_value, current_value in chain(
        identity.find_changed_settings(model, setting_names, saved, saved_normalizer, initial_settings),
        identity.find_changed_total_timesteps(model.get_attributes(), saved) if call_kind == "interrupted" else (),
        identity.find_changed_details(initial_details, details, setting_names, script_config)
        if initial_details and details
        else (),
    ):
        raise ValueError(
            f"The run in {directory} has `{name}={saved_value}`, and this one {current_value}. "
            "Resume with the same settings, or choose another `save_path`."
        )
    _restore_model(model, saved, parameters, saved_normalizer)
    if state["callbacks"]["call_index"] and isinstance(model.replay_buffer, PrioritizedReplayBuffer):
        model.replay_buffer.offline_dataset = None  # the checkpoint also has what the script adds between its calls
    model.restore_collection(directory / BUFFER_FILENAME, state)
    generators.set_state(model, state["random"])
    if call_kind == "skipped":
        print(f"Skipping {state['callbacks']['call_index']} finished learn() calls of the run in {directory}.")
    else:
        _print_resume_summary(directory, saved, model.get_config(), script_config)
    return state["callbacks"]


def _print_resume_summary(directory: Path, saved: dict[str, Any], config: DQNConfig, script_config: DQNConfig) -> None:
    step = saved["num_timesteps"]
    if step < saved["_total_timesteps"]:
        print(f"Resuming from {directory} at step {step:,} of {saved['_total_timesteps']:,}.")
    else:
        print(f"The run in {directory} was already finished at step {step:,}, so nothing is trained.")
    settings = identity.to_primitives(config.to_dict())
    script_settings = identity.to_primitives(script_config.to_dict())
    printed_values = settings | dict(train_freq=(config.train_freq.frequency, config.train_freq.unit.value))
    if kept_settings := [f"{name}={printed_values[name]}" for name in settings if settings[name] != script_settings[name]]:
        print(f"It keeps its own {', '.join(kept_settings)}.")
