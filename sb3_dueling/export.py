"""Exports the greedy policy as an ONNX file that takes raw observations."""

import copy
from typing import TYPE_CHECKING

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import nn

from sb3_dueling import masks, validation
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.evaluation import warn_if_trained_normalized
from sb3_dueling.serialization import files
from sb3_dueling.spaces import Key, get_part, get_subspaces, has_images, join_parts, split_parts

if TYPE_CHECKING:
    from google.protobuf.message import Message


def export_onnx(
    model: DuelingDoubleDQN,
    path: files.PathOrFile,
    *,
    action_masks: bool | None = None,
    channels_last: bool | None = None,
    vec_normalize: VecNormalize | None = None,
) -> None:
    """
    Write the greedy policy, with its preprocessing, for batches of any size. It needs the ``export`` extra.

    The input is ``observation``, or ``observation.<key>`` for each key of a ``Dict``.
    The outputs are ``action``, (batch, *the action space's shape), and ``q_values``, (batch, actions).
    A ``history_length`` adds the inputs ``episode_start`` and ``state.<index>``, and the outputs ``next_state.<index>``.

    :param model: The agent. It is not modified.
    :param path: The file to write
    :param action_masks: Add the boolean input ``action_masks``, (batch, actions), which constrains ``action``.
        By default, if the model was trained with masks. A mask in the observation applies without that input.
    :param channels_last: Whether images have the shape (height, width, channels). By default, as the model's env returns them.
    :param vec_normalize: The statistics that observations are normalized by. By default, those of the model's env.
    """
    if action_masks is None:
        action_masks = model.get_config().use_masking and model.used_masks and not model.reads_observation_masks
    action_masks = validation.check_bool("action_masks", action_masks)
    if not isinstance(vec_normalize, VecNormalize | None):
        validation.raise_invalid_value("vec_normalize", vec_normalize, "a VecNormalize, such as VecNormalize.load() returns")
    normalizer = vec_normalize or model.get_vec_normalize_env()
    if normalizer is None:
        warn_if_trained_normalized(model, "pass `vec_normalize`, or the file will expect normalized observations")
    channels_last = validation.make_optional_check(validation.check_bool)("channels_last", channels_last)
    transposed_keys = _get_transposed_keys(model, channels_last)
    subspaces = get_subspaces(model.observation_space)
    transforms = {key: _InputTransform(key, space, key in transposed_keys, normalizer) for key, space in subspaces.items()}

    examples = {"observation" if key is None else f"observation.{key}": transforms[key].example for key in transforms}
    output_names = ["action", "q_values"]
    if history := model.policy.encoder.history:
        dtypes = [*(transform.state_dtype for transform in transforms.values()), th.int64]
        examples["episode_start"] = th.ones(2, dtype=th.bool)
        for index, (shape, dtype) in enumerate(zip(history.shapes, dtypes, strict=True)):
            examples[f"state.{index}"] = th.zeros(2, *shape, dtype=dtype)
            output_names.append(f"next_state.{index}")
    if action_masks:
        examples["action_masks"] = th.ones(2, model.policy.q_net.actions.n_choices, dtype=th.bool)
    program = th.onnx.export(
        _GreedyPolicy(model, transforms).eval(),
        (list(examples.values()),),
        input_names=list(examples),
        output_names=output_names,
        dynamic_shapes=([{0: "batch"}] + [{0: th.export.Dim.DYNAMIC}] * (len(examples) - 1),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model_proto = program.model_proto
    _strip_metadata(model_proto)
    with files.atomic_write(path, "onnx") as file:
        file.write(model_proto.SerializeToString())


def _strip_metadata(message: "Message") -> None:
    """Remove the stack traces that the exporter attaches to each node, since they contain local paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _strip_metadata(child)


def _get_transposed_keys(model: DuelingDoubleDQN, channels_last: bool | None) -> list[Key]:
    """Return the keys of the images that are channels-last in the input and channels-first in the network."""
    subspaces = get_subspaces(model.observation_space)
    image_keys = [key for key, space in subspaces.items() if has_images(space, model.policy.normalize_images)]
    if channels_last and not image_keys:
        validation.raise_invalid_value("channels_last", True, f"omitted, as {model.observation_space} holds no image")
    if channels_last is not None or not image_keys:
        return image_keys if channels_last else []
    if model.env is None:
        raise ValueError(
            "`channels_last=None` infers the channel order from the model's env, but it has none: pass `channels_last`."
        )
    wrapper = unwrap_vec_wrapper(model.env, VecTransposeImage)
    return [] if wrapper is None or wrapper.skip else vars(wrapper).get("image_space_keys", [None])


class _InputTransform(nn.Module):
    """Applies the transforms of ``VecTransposeImage`` and then ``VecNormalize`` to one part of the observation."""

    def __init__(self, key: Key, space: spaces.Space, is_transposed: bool, normalizer: VecNormalize | None) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.clip: float | None = None
        dtype = space.dtype
        shape = space.shape or ()
        if normalizer is not None and normalizer.norm_obs and (key is None or key in (normalizer.norm_obs_keys or ())):
            statistics_by_key: dict[Key, RunningMeanStd] = split_parts(normalizer.obs_rms)
            statistics = statistics_by_key[key]
            if statistics.mean.shape != shape:
                raise ValueError(f"`vec_normalize` is for the shape {statistics.mean.shape}, but the model takes {space}.")
            if "old_obs" in vars(normalizer):  # VecNormalize declares images to be floats
                dtype = get_part(normalizer.old_obs, key).dtype
            precision = th.float64 if dtype == np.float64 else th.float32  # not every runtime has doubles
            self.mean = nn.Buffer(th.tensor(statistics.mean, dtype=precision))
            self.std = nn.Buffer(th.tensor(np.sqrt(statistics.var + normalizer.epsilon), dtype=precision))
            self.clip = float(normalizer.clip_obs)
        if is_transposed:
            shape = (*shape[1:], shape[0])
        self.example = th.from_numpy(np.zeros((2, *shape), dtype))  # the exporter treats a batch size of 1 as static
        # ONNX Runtime has no Where for booleans and most small integers.
        self.state_dtype = th.promote_types(self(self.example).dtype, th.int32)

    def forward(self, part: th.Tensor) -> th.Tensor:
        if self.is_transposed:
            part = part.permute(0, 3, 1, 2)
        if self.clip is not None:
            part = ((part.to(self.mean.dtype) - self.mean) / self.std).clamp(-self.clip, self.clip)
        return part


class _GreedyPolicy(nn.Module):
    """The Q-network does the rest of the preprocessing itself: one-hot encoding, division by 255 and standardizing."""

    def __init__(self, model: DuelingDoubleDQN, transforms: dict[Key, _InputTransform]) -> None:
        super().__init__()
        self.q_net = copy.deepcopy(model.policy.q_net).cpu()
        self.keys = list(transforms)
        self.transforms = nn.ModuleList(transforms.values())
        self.encoder = model.policy.encoder
        self.reads_mask = model.reads_observation_masks

    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, ...]:
        observation = {key: self.transforms[index](inputs[index]) for index, key in enumerate(self.keys)}
        other_inputs = inputs[len(self.keys) :]
        state = None
        if history := self.encoder.history:
            episode_starts = other_inputs.pop(0)
            state = tuple(other_inputs.pop(0) for _ in history.shapes)
            observation = {key: observation[key].to(past.dtype) for key, past in zip(self.keys, state, strict=False)}
            state = history.restart(state, join_parts(observation), episode_starts)
        legal_mask = other_inputs[0] if other_inputs else None
        if legal_mask is None and self.reads_mask:
            raw_batch = join_parts(dict(zip(self.keys, inputs, strict=False)))
            legal_mask = masks.select_latest_masks(raw_batch, self.q_net.actions) != 0
        batch = join_parts(observation)
        q_values = self.q_net(self.encoder.encode(batch, state))
        actions = self.q_net.actions
        indices = actions.select_greedy_actions(q_values, actions.to_output_masks(legal_mask))
        env_actions = actions.to_env(indices)
        next_state = self.encoder.advance_state(state, batch, env_actions) or ()
        return env_actions, actions.compute_choice_values(q_values), *next_state
