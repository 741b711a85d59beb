"""Checkpoints from which a run resumes as if it had not been interrupted."""

import signal
import sys
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_dueling import validation
from sb3_dueling.algorithm.callback_setup import walk_callbacks
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.serialization import files, identity, snapshots

# Without these, a resumed EvalCallback would replace the best model with its first one, and drop its history.
_EVAL_CALLBACK_ATTRIBUTES = (
    *("n_calls", "best_mean_reward", "last_mean_reward"),
    *("evaluations_timesteps", "evaluations_results", "evaluations_length", "evaluations_successes"),
)


@dataclass
class _RunState:
    """The checkpoint state of a run, over all of its ``learn()`` calls."""

    call_index: int = 0
    resume_call_index: int | None = None  # of the call that wrote the checkpoint, until the script reaches that call
    resume_directory: Path | None = None
    first_call_description: identity.Description = field(default_factory=dict)
    last_checkpoint: Path | None = None  # of the latest call that was not skipped
    unfinished_model: weakref.ref | None = None  # the model of a call that has not reached its total_timesteps

    def is_continued_by(self, model: DuelingDoubleDQN) -> bool:
        """Between two calls, a script may replace its model with one that it has saved and loaded."""
        return self.unfinished_model is None or self.unfinished_model() is model


_runs: dict[tuple[str | None, Path], _RunState] = {}  # by the model's ``checkpoint_run_id`` and ``save_path``


class ResumableCheckpointCallback(BaseCallback):
    """
    Saves everything that a run needs to resume: regularly, when training ends, and on SIGTERM or Ctrl-C.

    :param save_freq: Env steps between checkpoints, counted over all envs
    :param save_path: A directory for this run alone
    :param keep: How many checkpoints to keep
    :param resume: If ``save_path`` holds a checkpoint, resume from it. Running the same command again then resumes.
    :param verbose: 1 prints each checkpoint that is written. A resume is always printed.
    """

    model: DuelingDoubleDQN
    _run: _RunState

    def __init__(self, save_freq: int, save_path: str | Path, keep: int = 2, resume: bool = False, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.save_freq = validation.make_integer_check(1)("save_freq", save_freq)
        self.save_path = Path(save_path).resolve()
        self.keep = validation.make_integer_check(1)("keep", keep)
        self.resume = validation.check_bool("resume", resume)
        self.external_settings: identity.Description = {}  # settings outside the model, such as the zoo's
        self.ignored_settings: tuple[str, ...] = identity.IGNORED_SETTINGS  # these may differ from the checkpoint's
        self._loaded_directory: Path | None = None  # the checkpoint that resume() has loaded the model from
        self._corrupt_checkpoints: list[Path] = []
        self._last_saved_timestep: int | None = None
        self._pending_signal: int | None = None
        self._previous_handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def _on_training_start(self) -> None:
        if not isinstance(self.model, DuelingDoubleDQN):
            raise ValueError(f"This callback needs a DuelingDoubleDQN as `model`, not a {type(self.model).__name__}.")
        model = self.model
        self._last_saved_timestep = None
        attributes = model.get_attributes()
        # The script's description of the run, before any callback has changed it.
        self._compared_settings = [
            name for name in model.get_config().find_non_default_settings() if name not in self.ignored_settings
        ]
        self._run_description: identity.Description = {}
        if self._loaded_directory is None:
            self._run_description["settings"] = identity.describe_settings(
                attributes, self._compared_settings, model.get_vec_normalize_env()
            )
            details = identity.describe_details(model, self._compared_settings)
            self._run_description["details"] = details | identity.to_primitives(self.external_settings)
        run = _runs.get((model.checkpoint_run_id, self.save_path))
        if run is not None and run.is_continued_by(model) and self._loaded_directory is None:
            if run.last_checkpoint is not None:
                snapshots.keep_finished_call(run.last_checkpoint, run.call_index)
            run.call_index += 1
        else:
            run = self._start_run()
            model.checkpoint_run_id = uuid.uuid4().hex  # a restored model has that of its checkpoint
        self._run = run
        if run.resume_call_index is not None:
            self._resume_call(run, run.resume_call_index)
        self.save_path.mkdir(parents=True, exist_ok=True)  # so that an invalid path fails before training
        files.sync_directory(self.save_path.parent)
        run.unfinished_model = weakref.ref(model)
        _runs[model.checkpoint_run_id, self.save_path] = run

        exit_stack = model.get_exit_stack()
        assert exit_stack is not None
        exit_stack.callback(self._raise_pending_signal)
        if threading.current_thread() is threading.main_thread():  # only the main thread may set signal handlers
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._defer_signal)

    def _start_run(self) -> _RunState:
        if not snapshots.list_checkpoints(self.save_path):
            return _RunState(first_call_description=self._run_description)
        if not self.resume:
            raise ValueError(
                f"`save_path={self.save_path}` holds another run's checkpoints. Pass `resume=True` to continue that run, "
                "or choose another `save_path`."
            )
        directory = self._loaded_directory or snapshots.find_latest_valid_checkpoint(self.save_path)
        state = snapshots.read_state(directory)["callbacks"]
        call_index = state["call_index"]
        # resume() continues the interrupted call directly, whereas a script starts again from its first call.
        return _RunState(call_index if self._loaded_directory else 0, call_index, directory, state["first_call"])

    def _resume_call(self, run: _RunState, resume_call_index: int) -> None:
        """Skip the calls that the run had finished. Code between them gets the model that each call had ended with."""
        assert run.resume_directory is not None
        if run.call_index == resume_call_index:
            # After skipped calls the model is the restored one, so its details no longer describe the script.
            details = None if run.call_index else self._run_description.get("details")
            self._restore(run.resume_directory, details, "continued" if self._loaded_directory else "interrupted")
            run.resume_call_index = None
            run.last_checkpoint = run.resume_directory
            return
        if run.call_index == 0:
            self._restore(run.resume_directory, self._run_description.get("details"), "skipped")
        self._restore_eval_callbacks(snapshots.restore_finished_call(self.model, self.save_path, run.call_index))
        self.model.skip_learn_call()
        self._last_saved_timestep = self.model.num_timesteps

    def _restore(self, directory: Path, details: identity.Description | None, call_kind: snapshots.CallKind) -> None:
        state = snapshots.restore_checkpoint(self.model, directory, self._compared_settings, details, call_kind)
        self._run_description |= {name: state[name] for name in ("settings", "details") if name in state}
        self._restore_eval_callbacks(state["evaluations"])
        self.num_timesteps = self.model.num_timesteps
        self._last_saved_timestep = self.num_timesteps
        directories = snapshots.list_checkpoints(self.save_path)
        self._corrupt_checkpoints = directories[directories.index(directory) + 1 :]

    def _restore_eval_callbacks(self, records: list[dict[str, Any]]) -> None:
        for eval_callback, record in zip(self._find_eval_callbacks(), records, strict=False):
            vars(eval_callback).update(record)

    def _on_step(self) -> bool:
        if self.num_timesteps % self.save_freq < self.model.n_envs:
            self.model.defer_callback(self._save)  # this step is not in the buffer yet
        return self._pending_signal is None

    def _on_training_end(self) -> None:
        if self.model.get_exit_stack() is not None:  # the zoo calls this again afterwards, even after a crash
            self._save()
            if self.model.num_timesteps >= self.model.get_attributes()["_total_timesteps"]:
                self._run.unfinished_model = None

    def _save(self) -> None:
        if self._last_saved_timestep != self.model.num_timesteps:
            arguments = dict(save_freq=self.save_freq, keep=self.keep, verbose=self.verbose)
            records = [
                {name: getattr(callback, name) for name in _EVAL_CALLBACK_ATTRIBUTES}
                for callback in self._find_eval_callbacks()
            ]
            state = dict(
                arguments=arguments,
                evaluations=records,
                call_index=self._run.call_index,
                first_call=self._run.first_call_description,
                **self._run_description,
            )
            directory = snapshots.write_checkpoint(self.model, self.save_path, self.keep, state, self._corrupt_checkpoints)
            self._run.last_checkpoint = directory
            self._last_saved_timestep = self.model.num_timesteps
            if self.verbose >= 1:
                print(f"Saved a checkpoint to {directory}")

    def _find_eval_callbacks(self) -> list[EvalCallback]:
        return [callback for callback in walk_callbacks(self.locals["callback"]) if isinstance(callback, EvalCallback)]

    def _defer_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Defer the signal until the model's state is consistent. A second signal is handled immediately."""
        self._pending_signal = signal_number
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _raise_pending_signal(self) -> None:
        self._restore_handlers()
        signal_number = self._pending_signal
        self._pending_signal = None
        if signal_number is None:
            return
        try:
            # If the signal has killed the env's worker processes too, learn() is exiting with their error.
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit):
                self._save()
        except Exception:
            traceback.print_exc()  # the signal is about to end the process
            raise
        finally:
            signal.raise_signal(signal_number)


def resume(
    save_path: str | Path, env: GymEnv, callback: MaybeCallback = None, device: th.device | str = "auto", **learn_kwargs: Any
) -> DuelingDoubleDQN:
    """
    Finish the run whose checkpoints are in ``save_path``, from the latest valid one, and continue to save there.

    :param env: A new env like the one that the run had, with the same wrappers
    :param callback: The run's other callbacks
    :param learn_kwargs: ``log_interval``, ``tb_log_name`` or ``progress_bar``
    :return: The trained model
    """
    directory = snapshots.find_latest_valid_checkpoint(Path(save_path).resolve())
    state = snapshots.read_state(directory)
    model = state["model_class"].load(directory / snapshots.MODEL_FILENAME, env, device)
    checkpoint_callback = ResumableCheckpointCallback(save_path=save_path, resume=True, **state["callbacks"]["arguments"])
    callbacks: list[BaseCallback] = []
    for item in callback if isinstance(callback, list) else [callback]:
        if isinstance(item, ResumableCheckpointCallback) and item.save_path == checkpoint_callback.save_path:
            checkpoint_callback = ResumableCheckpointCallback(item.save_freq, save_path, item.keep, True, item.verbose)
        elif item is not None:
            callbacks.append(item if isinstance(item, BaseCallback) else ConvertCallback(item))
    checkpoint_callback._loaded_directory = directory
    remaining_timesteps = max(model.get_attributes()["_total_timesteps"] - model.num_timesteps, 0)
    return model.learn(remaining_timesteps, [checkpoint_callback, *callbacks], reset_num_timesteps=False, **learn_kwargs)
