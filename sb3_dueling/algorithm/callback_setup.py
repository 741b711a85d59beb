"""Adapts SB3's callbacks to action masks, flattened observations, histories and offline training."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback, ProgressBarCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dueling.masks import MaskReader, VecMaskedObservations
from sb3_dueling.nesting import VecFlatDictObservation, flatten_env
from sb3_dueling.vec_envs import unwrap_vec_env


class OfflineProgressBarCallback(ProgressBarCallback):
    """Counts gradient steps, whatever the number of envs."""

    def _on_step(self) -> bool:
        self.pbar.update(1)
        return True


def walk_callbacks(callback: MaybeCallback) -> Iterator[BaseCallback]:
    """Yield ``callback`` and every callback nested in it."""
    if isinstance(callback, BaseCallback):
        yield callback
    if isinstance(callback, list | CallbackList):
        for child in callback if isinstance(callback, list) else callback.callbacks:
            yield from walk_callbacks(child)
    elif isinstance(callback, EventCallback):
        yield from walk_callbacks(callback.callback)


def align_eval_wrappers(callback: MaybeCallback, training_env: VecEnv | None, has_history: bool) -> AbstractContextManager:
    """Give evaluation envs this package's outermost wrapper only if the training env has it: SB3 pairs wrappers by depth."""

    def align_wrapper(env: VecEnv) -> VecEnv:
        if has_history and getattr(unwrap_vec_env(env), "has_reset_steps", False):
            raise ValueError(
                "With autoreset_mode=NEXT_STEP, EvalCallback would begin each history with the previous episode's final "
                "observation. With `history_length`, create `eval_env` with `autoreset_mode=AutoresetMode.SAME_STEP`."
            )
        if isinstance(training_env, VecFlatDictObservation):
            return flatten_env(env)
        if isinstance(env, VecMaskedObservations):
            return env if isinstance(training_env, VecMaskedObservations) else env.venv
        return VecMaskedObservations(env) if isinstance(training_env, VecMaskedObservations) else env

    return _replace_eval_envs(callback, align_wrapper)


def attach_eval_masks(callback: MaybeCallback) -> AbstractContextManager:
    """Make each ``EvalCallback`` evaluate with its env's masks."""
    return _replace_eval_envs(callback, _make_masked_view)


@contextmanager
def _replace_eval_envs(callback: MaybeCallback, replace_env: Callable[[VecEnv], VecEnv]) -> Iterator[None]:
    with ExitStack() as exit_stack:
        for evaluator in walk_callbacks(callback):
            if isinstance(evaluator, EvalCallback):
                original = evaluator.eval_env
                evaluator.eval_env = replace_env(original)
                exit_stack.callback(_restore_eval_env, evaluator, evaluator.eval_env, original)
        yield


def _restore_eval_env(evaluator: EvalCallback, replacement: VecEnv, original: VecEnv) -> None:
    if evaluator.eval_env is replacement:  # a script may have assigned another
        evaluator.eval_env = original


def _make_masked_view(env: VecEnv) -> VecEnv:
    """
    Return an object with the class and the attributes of ``env``, whose observations carry their masks.
    A wrapper would break ``sync_envs_normalization``, and a patched ``VecNormalize`` could not be pickled.
    """
    if isinstance(env, VecMaskedObservations):
        return env
    reader = MaskReader(env)

    def reset() -> VecEnvObs:
        return reader.attach_masks(env.reset())

    def step(actions: np.ndarray) -> VecEnvStepReturn:
        observations, rewards, dones, infos = env.step(actions)
        return reader.attach_masks(observations, np.flatnonzero(dones).tolist(), infos), rewards, dones, infos

    members = dict(
        reset=property(lambda _: reset),  # a property has precedence over a patch in the shared attributes
        step=property(lambda _: step),
        __del__=lambda _: None,  # the view does not own the env
        __reduce_ex__=lambda _, protocol: (_get_same_env, (env,)),
    )
    view: VecEnv = object.__new__(type(type(env).__name__, (type(env),), members))
    view.__dict__ = vars(env)
    return view


def _get_same_env(env: VecEnv) -> VecEnv:
    """A view is pickled as its env. Saved files may contain this function's name."""
    return env
