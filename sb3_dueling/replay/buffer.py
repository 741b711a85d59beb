"""The replay buffer: SB3's interface over priorities, n-step windows and observation storage."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling import validation
from sb3_dueling.actions import ActionEncoding
from sb3_dueling.batch import Batch, convert_samples, to_device, to_numpy
from sb3_dueling.encoding import InputEncoder
from sb3_dueling.replay.capacity import plan_row_count, reserve_capacity
from sb3_dueling.replay.columns import TURN_PASSED, Columns
from sb3_dueling.replay.inputs import read_inputs
from sb3_dueling.replay.protocol import PriorityUpdate, ReplayArrays, WindowColumns, skip_priority_update
from sb3_dueling.replay.storage import ArrayStorage, Storage, find_frame_axis
from sb3_dueling.serialization import files
from sb3_dueling.serialization.migrations import migrate_buffer
from sb3_dueling.spaces import Key, get_part, get_subspaces, join_parts
from sb3_dueling.type_aliases import Array, Observations

if TYPE_CHECKING:
    from sb3_dueling.replay.frames import FrameStorage
    from sb3_dueling.replay.n_step import Windows
    from sb3_dueling.replay.sampler import PrioritizedSampler

# These are built on demand, and are not pickled as objects.
_CACHED_PROPERTIES = ("columns", "storages", "sampler", "_matrices", "_append_kernel")
_UNSAVED_ATTRIBUTES = (*_CACHED_PROPERTIES, "action_encoding", "encoder", "is_configured", "reward_baseline")
_SAMPLING_METHODS = ("sample", "sample_batch", "_get_samples", "update_priorities")
_KERNEL_DTYPE_CODES = "?fd" + np.typecodes["AllInteger"]  # Numba has no float16, long double or object arrays
_NO_FLAGS = np.zeros(0, np.bool_)

type RandomSource = np.random.Generator | ModuleType  # the module is np.random


class PrioritizedReplayBufferSamples(NamedTuple):
    """The fields of SB3's ``ReplayBufferSamples``, then four more."""

    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    weights: th.Tensor  # (batch, 1), importance weights
    indices: np.ndarray  # (batch,), for ``update_priorities``
    next_masks: th.Tensor | None  # (batch, actions), if the env has action masks
    masks: th.Tensor | None = None  # the same for the observations


def _make_column_property(name: str) -> Any:
    return property(lambda buffer: buffer.columns[name])


class _MirroredSetting[Value]:
    """Rejects an assignment that the model would overwrite. It has no ``__get__``, so reads use the instance's dict."""

    def __init__(self, setting: str) -> None:
        self.setting = setting

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:

        def __get__(self, buffer: "PrioritizedReplayBuffer", owner: type) -> Value: ...

    def __set__(self, buffer: "PrioritizedReplayBuffer", value: Value) -> None:
        if buffer.is_configured:
            raise ValueError(f"The model sets its replay buffer's `{self.name}`: assign `model.{self.setting} = {value!r}`.")
        vars(buffer)[self.name] = value


class PrioritizedReplayBuffer(ReplayBuffer):
    """
    Replay buffer with proportional priorities and n-step returns, for any observation space that SB3 supports.
    The frames of images are stored once each. It takes the arguments of SB3's ``ReplayBuffer``, and:

    :param optimize_memory_usage: Store each observation once even if it is not an image
    :param prioritized: If False, sample uniformly
    :param alpha: The exponent on priorities
    :param beta: The exponent on importance weights
    :param eps: Added to each absolute TD error, so that every transition can be sampled
    :param n_steps: The longest window of rewards
    :param gamma: The discount factor within a window
    :param compress_frames: Keep frames LZ4-compressed
    """

    has_derived_masks = False  # whether a migration derived `masks`, so that each episode's first mask is unknown
    actions, rewards, dones, timeouts = map(_make_column_property, ("actions", "rewards", "dones", "timeouts"))  # SB3's arrays
    alpha = _MirroredSetting[float]("prioritized_replay_alpha")
    beta = _MirroredSetting[float]("prioritized_replay_beta0")
    eps = _MirroredSetting[float]("prioritized_replay_eps")
    prioritized = _MirroredSetting[bool]("prioritized_replay")
    gamma = _MirroredSetting[float]("gamma")
    n_steps = _MirroredSetting[int]("n_steps")
    cut_traces = False  # whether an n-step window ends before an off-policy action
    accelerate = True  # whether frames may be stored on a GPU
    is_configured = False  # whether a model has applied its settings, which the buffer then mirrors
    offline_dataset: "PrioritizedReplayBuffer | None" = None  # the transitions from ``add_episodes``
    encoder_options: Mapping[str, Any] = {}  # the model's, so that a copy of the buffer returns the same inputs
    reward_baseline = 0.0  # subtracted from each reward that is read
    max_capacity = 0  # up to this many transitions, the buffer grows and overwrites nothing
    n_added = 0  # transitions, including those that have been overwritten since

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        prioritized: bool = True,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        n_steps: int = 1,
        gamma: float = 0.99,
        compress_frames: bool = False,
    ) -> None:
        n_parts = len(ActionEncoding(action_space).part_sizes)
        n_rows = max(validation.make_integer_check(1)("buffer_size", buffer_size) // n_envs, 1)
        # ReplayBuffer's would allocate, and neither takes actions with several axes.
        BaseBuffer.__init__(self, n_rows, observation_space, spaces.MultiBinary(n_parts), device, n_envs)
        self.action_space = action_space
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = validation.check_bool("handle_timeout_termination", handle_timeout_termination)
        self.prioritized = validation.check_bool("prioritized", prioritized)
        self.alpha = validation.check_non_negative("alpha", alpha)
        self.beta = validation.check_fraction("beta", beta)
        self.eps = validation.check_non_negative("eps", eps)
        self.n_steps = validation.make_integer_check(1)("n_steps", n_steps)
        self.gamma = validation.check_fraction("gamma", gamma)
        self.compress_frames = validation.check_bool("compress_frames", compress_frames)
        self.last_indices = np.zeros(0, np.int64)  # of the latest batch
        self._check_compression(self.compress_frames)

    def get_layout(self) -> dict[Key, tuple[tuple[int, ...], np.dtype, bool]]:
        """Return the shape and dtype of each part of the observation, and whether it has frames."""
        subspaces = get_subspaces(self.observation_space)
        # As in SB3, a Discrete observation has one axis.
        shapes = {key: (1,) if isinstance(space, spaces.Discrete) else space.shape or () for key, space in subspaces.items()}
        dtypes = {key: np.dtype(space.dtype) for key, space in subspaces.items()}
        return {
            key: (shape, dtypes[key], self.optimize_memory_usage or find_frame_axis(shape, dtypes[key]) is not None)
            for key, shape in shapes.items()
        }

    @cached_property
    def action_encoding(self) -> ActionEncoding:
        """A model replaces this with its policy's."""
        return ActionEncoding(self.action_space)

    @cached_property
    def encoder(self) -> InputEncoder:
        return InputEncoder(self.observation_space, self.action_space, **self.encoder_options)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.buffer_size, self.n_envs, self.action_encoding)

    # These import Numba, which a model that only predicts does not need.

    @cached_property
    def storages(self) -> dict[Key, Storage]:
        from sb3_dueling.replay.frames import FrameStorage

        storages: dict[Key, Storage] = {}
        for key, (shape, dtype, is_frame_storage) in self.get_layout().items():
            size = (self.buffer_size, self.n_envs, shape, dtype)
            if is_frame_storage:
                storages[key] = FrameStorage(*size, find_frame_axis(shape, dtype), self.compress_frames)
            else:
                storages[key] = ArrayStorage(*size)
        return storages

    @cached_property
    def sampler(self) -> "PrioritizedSampler":
        from sb3_dueling.replay.sampler import PrioritizedSampler

        return PrioritizedSampler(self.buffer_size * self.n_envs, self.alpha, self.eps)

    @cached_property
    def _matrices(self) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """``ReplayArrays.observations``. It is empty unless all parts are plain arrays of one dtype that Numba supports."""
        # The order is that of the model's space, since equal Dict spaces may order their keys differently.
        keys = get_subspaces(self.encoder.observation_space)
        storages = [storage for storage in map(self.storages.get, keys) if isinstance(storage, ArrayStorage)]
        dtypes = {storage.obs_entries.dtype for storage in storages}
        is_supported = len(storages) == len(keys) and len(dtypes) == 1 and dtypes.pop().char in _KERNEL_DTYPE_CODES
        return tuple(storage.matrices for storage in storages) if is_supported else ()

    @cached_property
    def _append_kernel(self) -> Callable[..., bool]:
        """Cached, since an import statement would slow down every env step."""
        from sb3_dueling.replay.append import append_continuing_step

        return append_continuing_step

    @property
    def observations(self) -> Any:  # type: ignore[override]
        return join_parts({key: storage.observations for key, storage in self.storages.items()})

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return join_parts({key: storage.next_observations for key, storage in self.storages.items()})

    @property
    def n_stored(self) -> int:
        """Transitions, whereas ``size()`` counts rows of ``n_envs``."""
        return (self.buffer_size if self.full else self.pos) * self.n_envs

    @property
    def can_sample(self) -> bool:
        return self.full or self.pos > 0

    def add(  # type: ignore[override]
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        columns = self.columns
        row = self.pos
        discontinuities = columns["discontinuities"]
        timeouts = columns["timeouts"]
        for key, storage in self.storages.items():
            storage.write(row, get_part(obs, key), get_part(next_obs, key))
            # SB3 does not mark where a stream restarts, so a window ends wherever obs differs from the last next_obs.
            if (row or self.full) and storage.obs_entries[row].tobytes() != storage.next_obs_entries[row - 1].tobytes():
                discontinuities[row - 1] |= (
                    (storage.obs_entries[row] != storage.next_obs_entries[row - 1]).reshape(self.n_envs, -1).any(1)
                )
        columns["actions"][row] = action.reshape(self.n_envs, -1)
        columns["rewards"][row] = reward
        columns["dones"][row] = done
        timeouts[row] = discontinuities[row] = False
        if self.handle_timeout_termination:
            for env in columns["dones"][row].nonzero()[0].tolist():
                timeouts[row, env] = bool(infos[env].get("TimeLimit.truncated"))
        columns.reset_optional_columns(row)
        if self.prioritized:
            self._get_configured_sampler().add(row * self.n_envs, self.n_envs)
        self.n_added += self.n_envs
        self.pos += 1
        if self.pos == self.buffer_size < self.max_capacity // self.n_envs:
            self.resize(plan_row_count(self, 1) * self.n_envs)
        if self.pos == self.buffer_size:
            self.full = True
            self.pos = 0

    def try_append(
        self, obs: Observations, next_obs: Observations, action: np.ndarray, reward: np.ndarray, done: np.ndarray
    ) -> bool:
        """A faster ``add`` for a step in mid-episode with one array as its observation. Return False if it does not apply."""
        row = self.pos
        matrices = self._matrices
        is_supported = len(matrices) == 1 and self.columns.basic and 0 < row < self.buffer_size - 1
        is_supported = is_supported and getattr(self.add, "__func__", None) is PrioritizedReplayBuffer.add
        if not (is_supported and type(obs) is np.ndarray):
            return False
        next_array: np.ndarray = next_obs  # type: ignore[assignment]
        if not (obs.dtype is next_array.dtype is matrices[0][0].dtype and reward.dtype.char in _KERNEL_DTYPE_CODES):
            return False
        if self.prioritized and self.sampler.alpha != self.alpha:  # add() applies the new alpha first
            return False
        n_envs = self.n_envs
        transition = obs.ravel(), next_array.ravel(), action.ravel(), reward, done
        if len(done) != n_envs or not self._append_kernel(*transition, row * n_envs, matrices[0], self.columns.basic):
            return False
        if self.prioritized:
            self.sampler.add(row * n_envs, n_envs)
        self.n_added += n_envs
        self.pos = row + 1
        return True

    def store(self, *transition: Any, **columns: ArrayLike) -> None:
        """``add`` a transition, along with its values for optional columns."""
        row = self.pos
        self.add(*transition)
        for name, values in columns.items():
            self.columns[name][row] = values
        if "skipped" in columns and self.prioritized:
            self.sampler.remove(row * self.n_envs + np.flatnonzero(columns["skipped"]))

    def mark_discontinuity(self) -> None:
        """Record that the next transition does not continue the last one."""
        if self.n_stored:
            self.columns["discontinuities"][self.pos - 1] = True

    def reset(self) -> None:
        super().reset()
        self.last_indices = np.zeros(0, np.int64)
        for name in _CACHED_PROPERTIES:
            vars(self).pop(name, None)

    def resize(self, buffer_size: int) -> None:
        """Set the capacity to ``buffer_size`` transitions, and keep the most recent ones that fit."""
        n_rows = max(buffer_size // self.n_envs, 1)
        if n_rows == self.buffer_size:
            return
        if not self.size():
            PrioritizedReplayBuffer.reset(self)
            self.buffer_size = n_rows
            return
        rows = np.arange(self.pos - min(self.size(), n_rows), self.pos)  # oldest first
        columns = Columns(n_rows, self.n_envs, self.action_encoding)
        for name, column in self.columns.items():
            columns[name][: len(rows)] = column[rows]
        for storage in self.storages.values():
            storage.resize(rows, n_rows)
        vars(self).pop("_matrices", None)
        sampler_state = self._get_configured_sampler().state_dict(self.n_stored) if self.prioritized else None
        self.columns = columns
        self.buffer_size = n_rows
        self.pos = len(rows) % n_rows
        self.full = len(rows) == n_rows
        self.last_indices = np.zeros(0, np.int64)
        if sampler_state:
            del self.sampler
            masses = sampler_state["masses"].reshape(-1, self.n_envs)[rows].ravel()
            self.sampler.load_state_dict(sampler_state | dict(masses=masses))

    def prepare(self, n_new_steps: int, columns: Collection[str] = ()) -> None:
        """Allocate for a run of ``n_new_steps`` that writes the optional ``columns``, or raise ``MemoryError``."""
        reserve_capacity(self, n_new_steps, columns)

    def configure(self, *, prioritized: bool, compress_frames: bool, encoder: InputEncoder, **settings: float) -> None:
        """Apply the model's settings."""
        self._check_compression(compress_frames)
        vars(self).update(settings, is_configured=True)
        for buffer in (self, self.offline_dataset):
            if buffer is not None:
                buffer.set_encoder(encoder)
        # A model that only predicts allocates no storage, and so needs neither Numba nor lz4.
        for storage in self.get_frame_storages() if "storages" in vars(self) else ():
            if not self.accelerate:
                storage.move_to_host()
            if compress_frames != self.compress_frames:
                storage.set_compression(compress_frames)
        self.compress_frames = compress_frames
        if prioritized != self.prioritized:
            vars(self)["prioritized"] = prioritized
            vars(self).pop("sampler", None)
            if prioritized:
                self.sampler.add(0, self.n_stored)
                self.sampler.remove(np.flatnonzero(self.columns.get("skipped", ())))

    def set_encoder(self, encoder: InputEncoder) -> None:
        self.encoder = encoder
        self.encoder_options = encoder.options
        vars(self).pop("_matrices", None)

    def set_beta(self, beta: float) -> None:
        vars(self)["beta"] = beta

    def get_frame_storages(self) -> list["FrameStorage"]:
        return [storage for storage in self.storages.values() if not isinstance(storage, ArrayStorage)]  # type: ignore[misc]

    def _check_compression(self, compress_frames: bool) -> None:
        if compress_frames and not any(is_frame_storage for *_, is_frame_storage in self.get_layout().values()):
            validation.raise_invalid_value("compress_frames", True, f"False, as {self.observation_space} holds no image")

    def sample_batch(
        self, batch_size: int, env: VecNormalize | None = None, rng: RandomSource = np.random
    ) -> tuple[Batch, PriorityUpdate]:
        """Like ``sample``, without the cost of making tensors. See ``ReplaySource``."""
        methods = getattr(self.sample, "__func__", None), getattr(self._get_samples, "__func__", None)
        if methods == (PrioritizedReplayBuffer.sample, PrioritizedReplayBuffer._get_samples):
            indices, weights = self._sample_indices(batch_size, rng)
            batch = self._read_batch(indices, weights, env)[0]
        else:  # a subclass overrides one of them
            samples = self.sample(batch_size, env=env)
            batch = convert_samples(samples, self.gamma, self.action_encoding)  # type: ignore[arg-type]
            if getattr(samples, "indices", None) is None:
                return batch, skip_priority_update
            indices = np.asarray(to_numpy(samples.indices)).ravel()
        return batch, partial(self._update_sampled_transitions, indices, self.columns, self.n_added)

    def _update_sampled_transitions(
        self, indices: np.ndarray, columns: Columns, n_added: int, td_errors: np.ndarray, off_policy: np.ndarray
    ) -> None:
        """``columns`` and ``n_added`` are the buffer's attributes at the time of sampling."""
        if columns is not self.columns:  # a resize or a reset has invalidated the indices
            return
        if n_added != self.n_added:
            is_retained = self.ages(indices) >= self.n_added - n_added
            indices = indices[is_retained]
            td_errors = td_errors[is_retained]
            off_policy = off_policy[is_retained]
        self.update_priorities(indices, td_errors)
        if self.cut_traces:
            columns["off_policy"].put(indices, off_policy)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedReplayBufferSamples:  # type: ignore[override]
        """Like ``ReplayBuffer.sample``, with the further fields ``weights``, ``indices``, ``next_masks`` and ``masks``."""
        return self._get_samples(self._sample_indices(batch_size, np.random)[0], env)

    def update_priorities(self, indices: Array, td_errors: Array) -> None:
        """Give the transitions at ``indices`` the priority ``|td_errors| + eps``. On an error, no priority has changed."""
        if self.prioritized:
            if indices is not self.last_indices or type(td_errors) is not np.ndarray or td_errors.dtype != np.float32:
                indices = np.asarray(to_numpy(indices), np.int64).ravel()
                td_errors = np.asarray(to_numpy(td_errors), float)
            td_errors = td_errors.ravel()
            if len(indices) != len(td_errors):
                raise ValueError(f"There are {len(indices)} indices but {len(td_errors)} TD errors.")
            self._get_configured_sampler().update(indices, td_errors, self.n_stored)

    def rescale_priorities(self, factor: float) -> None:
        if self.prioritized and factor != 1:
            self._get_configured_sampler().rescale(factor, self.n_stored)

    def read_observations(self, indices: np.ndarray, env: VecNormalize | None = None) -> Observations:
        """Return the network's inputs at ``indices``."""
        return to_numpy(read_inputs(self, indices, indices[:0], env)[0])

    def ages(self, indices: np.ndarray) -> np.ndarray:
        """How many env steps have been stored since each transition."""
        return (self.pos - 1 - indices // self.n_envs) % self.buffer_size * self.n_envs

    def effective_size(self) -> float:
        """The number of equally likely transitions that would be as diverse as the priorities are."""
        if self.prioritized and self.n_stored:
            return self.sampler.compute_effective_size(self.n_stored)
        return float(self.n_stored)

    def _get_configured_sampler(self) -> "PrioritizedSampler":
        sampler = self.sampler
        sampler.eps = self.eps
        if sampler.alpha != self.alpha:
            sampler.set_alpha(self.alpha, self.n_stored)
        return sampler

    def _sample_indices(self, batch_size: int, rng: RandomSource) -> tuple[np.ndarray, np.ndarray]:
        if not self.n_stored:
            raise ValueError(f"The replay buffer is empty, so batch_size={batch_size} transitions cannot be sampled.")
        if self.prioritized:
            sampler = self._get_configured_sampler()
            indices, weights = sampler.sample_indices(rng.random(batch_size), float(self.beta))
            while (is_excluded := self._flag_overwritten_histories(indices)) is not None and is_excluded.any():
                sampler.remove(indices[is_excluded])
                indices, weights = sampler.sample_indices(rng.random(batch_size), float(self.beta))
        else:
            indices = self._sample_uniform_indices(batch_size, rng)
            weights = np.ones(batch_size, np.float32)
        self.last_indices = indices
        return indices, weights

    def _sample_uniform_indices(self, count: int, rng: RandomSource) -> np.ndarray:
        indices = (rng.random(count) * self.n_stored).astype(np.int64)
        for find_excluded in (partial(self.columns.read, "skipped"), self._flag_overwritten_histories):
            is_excluded = find_excluded(indices)
            if is_excluded is not None and is_excluded.any():
                indices[is_excluded] = self._sample_uniform_indices(int(is_excluded.sum()), rng)
        return indices

    def _flag_overwritten_histories(self, indices: np.ndarray) -> np.ndarray | None:
        """Flag the transitions whose earlier steps may have been overwritten. Return None if no transition's have."""
        history = self.encoder.history
        if history is None or self.n_added <= self.n_stored or self.size() < 2 * history.length:
            return None
        return self.ages(indices) > self.n_stored - history.length * self.n_envs

    def _read_batch(self, indices: np.ndarray, weights: np.ndarray, env: VecNormalize | None) -> tuple[Batch, "Windows"]:
        from sb3_dueling.replay.n_step import read_windows  # deferred: predict() does not need Numba

        n_steps = min(self.n_steps, self.buffer_size)
        windows = read_windows(self._get_window_columns(), indices, n_steps)
        obs, next_obs = read_inputs(self, indices, windows.last_indices, env)
        if env is not None and env.norm_reward:
            # Each reward is normalized separately, as in SB3.
            windows.returns[:] = (self.gamma ** np.arange(n_steps)).dot(self._normalize_reward(windows.rewards, env))
        encoding = self.action_encoding
        actions = encoding.from_env(self.columns.flat["actions"].take(indices, 0))
        batch = Batch(obs, actions, next_obs, windows.returns, windows.discounts, weights)
        if "next_masks" in self.columns:
            next_masks = encoding.to_output_masks(self.columns.read("next_masks", windows.last_indices))
            masks = encoding.to_output_masks(self.columns.read("masks", indices))
            batch = batch._replace(next_masks=next_masks, masks=masks)
        return batch, windows

    def _get_window_columns(self) -> WindowColumns:
        columns = self.columns
        flat = columns.flat
        return WindowColumns(
            flat["rewards"],
            flat["dones"],
            flat["timeouts"],
            flat["discontinuities"],
            columns["off_policy"].ravel() if self.cut_traces else _NO_FLAGS,
            flat[TURN_PASSED],
            self.n_envs,
            (self.pos - 1) % self.buffer_size,
            float(self.gamma),
            float(self.reward_baseline),
        )

    def get_arrays(self) -> ReplayArrays | None:
        """Return the buffer's memory for a kernel that samples it, or None if sampling needs Python."""
        flat = self.columns.flat
        is_customized = type(self) is not PrioritizedReplayBuffer or not vars(self).keys().isdisjoint(_SAMPLING_METHODS)
        needs_encoding = not self.encoder.is_identity or (flat["masks"].size and self.action_encoding.is_flat)
        lacks_mask_column = flat["masks"].size != flat["next_masks"].size  # the kernel reads both or neither
        if (
            is_customized
            or needs_encoding
            or lacks_mask_column
            or not (self.prioritized and self._matrices and self.can_sample)
        ):
            return None
        return ReplayArrays(
            self._matrices,
            flat["actions"],
            flat["masks"],
            flat["next_masks"],
            self._get_window_columns(),
            min(self.n_steps, self.buffer_size),
            self._get_configured_sampler().tree.nodes,
            float(self.alpha),
            float(self.beta),
            float(self.eps),
        )

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> PrioritizedReplayBufferSamples:  # type: ignore[override]
        """``batch_inds`` are ``row * n_envs + env``, since each env's transition has its own priority."""
        indices = np.asarray(batch_inds, np.int64)
        if not (indices.min() >= 0 and indices.max() < self.n_stored):
            raise IndexError(f"batch_inds={indices} are not all within the {self.n_stored} stored transitions.")
        if self.prioritized:
            weights = self.sampler.compute_importance_weights(indices, float(self.beta))
        else:
            weights = np.ones(len(indices), np.float32)
        batch, windows = self._read_batch(indices, weights, env)
        dones = self.dones.take(windows.last_indices) * (1 - self.timeouts.take(windows.last_indices))
        return PrioritizedReplayBufferSamples(
            observations=to_device(batch.observations, self.device),
            actions=to_device(self.columns.flat["actions"].take(indices, 0), self.device),
            next_observations=to_device(batch.next_observations, self.device),
            dones=to_device(dones[:, None], self.device),
            rewards=to_device(windows.returns[:, None], self.device),
            discounts=to_device(windows.unmasked_discounts[:, None], self.device),
            weights=to_device(weights[:, None], self.device),
            indices=indices,
            next_masks=to_device(self.columns.read("next_masks", windows.last_indices), self.device),
            masks=to_device(self.columns.read("masks", indices), self.device),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only the filled rows, as built-in types and arrays, so that the file does not depend on the classes here."""
        n_rows = self.size()
        state = {name: value for name, value in vars(self).items() if name not in _UNSAVED_ATTRIBUTES}
        state.update(format_version=files.FORMAT_VERSION, device=str(self.device))
        if n_rows:
            state["columns"] = {name: column[:n_rows] for name, column in self.columns.items()}
            state["storages"] = {key: storage.state_dict(n_rows) for key, storage in self.storages.items()}
            if self.prioritized:
                state["sampler"] = self._get_configured_sampler().state_dict(self.n_stored)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("format_version")
        files.check_version(version, "replay buffer")
        migrate_buffer(state, version)
        columns = state.pop("columns", {})
        storages = state.pop("storages", {})
        sampler = state.pop("sampler", None)
        vars(self).update(state, device=get_device(state["device"]))
        for name, saved in columns.items():
            self.columns[name][: len(saved)] = saved
        for key, saved in storages.items():
            self.storages[key].load_state_dict(saved, self.pos - 1)
        if sampler:
            self.sampler.load_state_dict(sampler)

    def __copy__(self) -> "PrioritizedReplayBuffer":
        return copy.deepcopy(self)  # __setstate__ takes ownership of the frames, which two buffers must not share
