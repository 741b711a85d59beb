"""
Converts the models, weights, buffers and checkpoints of earlier formats. The values here are independent of the defaults.

Networks and buffers call this module as they load, so it imports their classes only inside its functions.
"""

import inspect
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from torch import nn

from sb3_dueling.batch import map_arrays
from sb3_dueling.spaces import get_subspaces, has_images, split_parts

if TYPE_CHECKING:
    from sb3_dueling.networks import DuelingQNetwork


def migrate_model(data: dict[str, Any]) -> dict[str, Any]:
    """``data`` holds the attributes of a saved model."""
    if data["format_version"] < 2:
        data.update(advantage_learning=0.0, exploration_round_robin=False)
    if data["format_version"] < 3:
        _migrate_to_version_3(data)
    if data["format_version"] < 4:
        _migrate_to_version_4(data)
    return data


def _migrate_to_version_4(data: dict[str, Any]) -> None:
    """Format 3 recorded which settings were passed, and derived modes from that. Now the modes are settings."""
    from sb3_dueling.replay import PrioritizedReplayBuffer
    from sb3_dueling.schedules import InverseSqrtSchedule

    if isinstance(data["_architecture"], dict):
        data["_architecture"] = dict(noise_decay=0.0, n_quantiles=None, max_flat_actions=32) | data["_architecture"]
    if "_n_offline_updates" not in data:  # before release 0.5
        data.update(_n_offline_updates=0, _method_masks_only=True, _normalized=_was_normalized(data))
    if data.pop("_method_masks_only"):  # it ignored masks in observations and infos
        data["use_masking"] = data["use_masking"] and data["_masked"]

    schedule = data["learning_rate"]
    data["learning_rate_decay"] = isinstance(schedule, InverseSqrtSchedule) and (schedule.end, schedule.power) == (0, 1)
    if data["learning_rate_decay"]:
        data["learning_rate"] = schedule.start
    data["max_buffer_size"] = data["buffer_size"]
    can_grow = data["replay_buffer_class"] is None or issubclass(data["replay_buffer_class"], PrioritizedReplayBuffer)
    if "buffer_size" not in data.pop("_given") and can_grow and data["buffer_size"] < 1_000_000:
        data["max_buffer_size"] = 1_000_000
        data["buffer_size"] = min(data["buffer_size"], 30_000)  # it held the current capacity, which is now derived
    if data["tau"] == 1 and data["target_update_interval"] is None:  # the target network always equaled the online one
        data.update(td_target="online", target_update_interval=10_000)
    data["_saved_overrides_train"] = False
    data["_is_self_play"] = False
    data["cql_weight"] = 0.1
    data["history_length"] = 1

    data["_component_states"] = dict(
        scheduler=dict(
            lifetime_timesteps=data.pop("_n_steps_ever"),
            call_length=data.pop("_call_length"),
            n_offline_updates=data.pop("_n_offline_updates"),
            exploration_rate=data.pop("_last_exploration_rate", data["exploration_rate"]),
        ),
        scale_fitter=dict(
            next_fit_time=data.pop("_next_fit"),
            max_reward=data.pop("_largest_reward"),
            used_vec_normalize=data.pop("_normalized"),
        ),
        mask_state=dict(used_masks=data.pop("_masked"), used_method=False),
    )


def _was_normalized(data: dict[str, Any]) -> bool:
    """Compare the model's last observation before and after ``VecNormalize``."""
    normalized = data.get("_last_obs")
    original = data.get("_last_original_obs")
    if normalized is None or original is None:
        return False
    return not all(split_parts(map_arrays(np.array_equal, normalized, original)).values())


def _migrate_to_version_3(data: dict[str, Any]) -> None:
    from sb3_dueling.defaults import DecayInEachCall
    from sb3_dueling.schedules import InverseSqrtSchedule

    default_values = data.pop("_defaulted")
    if isinstance(data["learning_rate"], DecayInEachCall):
        data["learning_rate"] = InverseSqrtSchedule(data["learning_rate"].start, 0.0, 1)
    if isinstance(getattr(data["lr_schedule"], "value_schedule", None), DecayInEachCall):
        data["lr_schedule"] = FloatSchedule(data["learning_rate"])
    linear_schedule = LinearSchedule(
        data["exploration_initial_eps"], data["exploration_final_eps"], data["exploration_fraction"]
    )
    if isinstance(data["exploration_schedule"], DecayInEachCall):
        data["exploration_schedule"] = linear_schedule
    data["_given"] = [name for name in ("buffer_size", "exploration_fraction") if data[name] != default_values.get(name)]
    if "exploration_fraction" not in data["_given"]:  # otherwise each later learn() call would restart at the initial epsilon
        data["exploration_fraction"] = None
        if repr(data["exploration_schedule"]) == repr(linear_schedule):  # any other schedule is user-defined
            data["exploration_schedule"] = InverseSqrtSchedule(
                data["exploration_initial_eps"], data["exploration_final_eps"], 2
            )
    data.update(scale_rewards=False, cut_traces=False, exploration_per_episode=False)
    data.update(_n_steps_ever=data["_n_calls"] * data["n_envs"], _call_length=data["_total_timesteps"], _next_fit=0)
    data.update(_architecture=_get_version_2_architecture, _largest_reward=0.0, _masked=data.get("_masked", False))


def _get_version_2_architecture(
    policy_class: type, space: spaces.Space, normalize_images: bool, policy_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the architecture defaults of formats 1 and 2, which saved only the ``policy_kwargs`` that were passed."""
    from sb3_dueling.networks import GridCNN, NatureConvolutions
    from sb3_dueling.policies import CnnPolicy, GridPolicy, MlpPolicy, MultiInputPolicy

    defining_class = next(base for base in policy_class.__mro__ if "default_extractor_class" in vars(base))
    default_extractors: dict[type, type] = {
        MlpPolicy: FlattenExtractor,
        CnnPolicy: NatureConvolutions,
        MultiInputPolicy: CombinedExtractor,
        GridPolicy: GridCNN,
    }
    default_extractor: type = default_extractors.get(defining_class) or vars(defining_class)["default_extractor_class"]
    extractor = policy_kwargs.get("features_extractor_class", default_extractor)
    extractor_kwargs = policy_kwargs.get("features_extractor_kwargs", {})
    uses_images = has_images(space, normalize_images and not extractor_kwargs.get("normalized_image"))
    flattens_inputs = extractor is FlattenExtractor or (extractor is CombinedExtractor and not uses_images)
    has_floats = any(np.issubdtype(subspace.dtype, np.floating) for subspace in get_subspaces(space).values())
    return dict(
        features_extractor_class=default_extractor,
        features_extractor_kwargs={GridCNN: dict(filters=64, maps=4), NatureConvolutions: dict(features_dim=None)}.get(
            extractor, {}
        ),
        net_arch=[] if issubclass(extractor, NatureCNN) else [128] if extractor is GridCNN else [128, 128],
        activation_fn=nn.ReLU,
        dueling="mean",
        stream_arch=[512] if extractor is NatureConvolutions and not extractor_kwargs.get("features_dim") else [],
        layer_norm=not uses_images,
        standardize_inputs=bool(policy_kwargs.get("layer_norm", not uses_images)) and flattens_inputs and has_floats,
        gap_gain=1.0,
        noise_decay=0.0,
        n_quantiles=None,
        max_flat_actions=32,
    )


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """``state`` holds what a checkpoint has besides its model and buffer."""
    if progress := state.pop("progress", None):  # up to version 2
        counts = {checksum: Counter(action_counts) for checksum, action_counts in progress.get("_turns", {}).items()}
        n_actions = 1 + max((action for action_counts in counts.values() for action in action_counts), default=0)
        rows = [
            [checksum + 1, *(action_counts[action] for action in range(n_actions))]
            for checksum, action_counts in counts.items()
        ]
        state["actor"] = dict(rng=state["random"]["model"], known_states=np.array(rows, np.float64))
        state["collector"] = dict(zip(("n_steps", "n_episodes"), progress["_rollout_progress"], strict=True))
    state["collector"].setdefault("n_updates_due", 0)
    state["callbacks"].setdefault("call_index", 0)
    state["callbacks"].setdefault("first_call", {})
    return state


def migrate_policy_arguments(arguments: dict[str, Any], policy_class: type) -> dict[str, Any]:
    """``arguments`` are the constructor's, from a file of ``policy.save``. It has no version."""
    if "max_flat_actions" in arguments or "dueling" not in arguments:
        return arguments
    if "max_flat_actions" in inspect.signature(policy_class).parameters:
        arguments = arguments | dict(max_flat_actions=32)
    extractor = arguments["features_extractor_class"]
    if extractor.__module__.startswith("sb3_dueling."):  # its own defaults are those of earlier formats; the policy's are not
        _, *parameters = inspect.signature(extractor).parameters.values()
        defaults = {parameter.name: parameter.default for parameter in parameters}
        arguments = arguments | dict(features_extractor_kwargs=defaults | (arguments["features_extractor_kwargs"] or {}))
    return arguments


def migrate_network(state: dict[str, th.Tensor], prefix: str, network: "DuelingQNetwork") -> None:
    """Convert the state dict of ``network``. It has no version, as it may come from a script or from SB3's DQN."""
    keys = [key for key in state if key.startswith(prefix)]
    if keys and f"{prefix}reward_scale" not in state:  # SB3's DQN, or up to format 2: the outputs are Q itself
        identity_scales = dict(reward_scale=1.0, has_reward_scale=1.0, gap_gain=1.0, max_gap_increase=4.0)
        state.update({prefix + name: th.tensor(value) for name, value in identity_scales.items()})
    if keys and f"{prefix}curvature" not in state:  # up to format 3, Q is linear in the outputs
        state.update({f"{prefix}curvature": th.tensor(0.0), f"{prefix}value_offset": th.tensor(0.0)})
    for key in keys:
        module, _, name = key.rpartition(".")
        if name == "most_widening":
            state[f"{prefix}max_gap_increase"] = state.pop(key)
        elif name == "has_varied":
            state[f"{module}.is_fitted"] = state.pop(key)
        elif key == f"{prefix}q_net.0.statistics":  # up to format 2, inputs were not clipped
            shift = state[f"{module}.shift"]
            state[f"{module}.limit"] = th.full_like(shift, 1e30)
            state[f"{module}.is_fitted"] = state.pop(key)[0].any().expand(len(shift))
    if (limit := state.get(f"{prefix}q_net.0.limit")) is not None:
        for name in ("origin", "tail_gain"):  # up to format 3, inputs were clipped at the limit
            state.setdefault(f"{prefix}q_net.0.{name}", th.zeros_like(limit))
    _migrate_board_scalers(state, prefix, network)
    _migrate_image_scalers(state, prefix, network)
    _migrate_lookup_scaler(state, prefix, network)


def _migrate_board_scalers(state: dict[str, th.Tensor], prefix: str, network: "DuelingQNetwork") -> None:
    """Up to format 3, boards were not scaled."""
    from sb3_dueling.networks import BoardScaler

    for module_name, module in network.named_modules():
        if isinstance(module, BoardScaler):
            for name, value in dict(shift=0, scale=1, is_fitted=1).items():
                state.setdefault(f"{prefix}{module_name}.{name}", th.full_like(module.shift, value))


def _migrate_image_scalers(state: dict[str, th.Tensor], prefix: str, network: "DuelingQNetwork") -> None:
    """Up to format 3, ``is_fitted`` was one flag for all channels."""
    for name, buffer in network.named_buffers():
        key = prefix + name
        if name.endswith(".is_fitted") and key in state and state[key].ndim == 0:
            state[key] = state[key].expand_as(buffer)


def _migrate_lookup_scaler(state: dict[str, th.Tensor], prefix: str, network: "DuelingQNetwork") -> None:
    """Files without a lookup have statistics for each one-hot column. A lookup has one input for each encoding."""
    if not (network.scaler and network.lookups):
        return
    for name in network.scaler.state_dict():
        key = f"{prefix}q_net.0.{name}"
        if key in state and len(state[key]) == network.features_dim:
            state[key] = state[key][network.lookups[0].starts.cpu()]


def migrate_buffer(state: dict[str, Any], version: int) -> None:
    if version >= 4:
        return
    columns = state.get("steps", {})
    if (next_masks := state.pop("next_masks", None)) is not None:  # formats 1 and 2
        columns["next_masks"] = next_masks
    if "next_masks" in columns and "masks" not in columns:  # they can be derived only within an episode
        continues_episode = np.roll((columns["dones"] == 0) & ~columns["breaks"], 1, 0)
        continues_episode[state["pos"] * state["full"]] = False
        columns["masks"] = np.roll(columns["next_masks"], 1, 0) | ~continues_episode[..., None]
        state["has_derived_masks"] = True
    _rename_keys(columns, breaks="discontinuities")
    _rename_keys(state.get("priorities", {}), highest="max_priority")
    _rename_keys(state, steps="columns", priorities="sampler", log="offline_dataset", grows_to="max_capacity")


def _rename_keys(state: dict[str, Any], **new_names: str) -> None:
    for name in new_names.keys() & state.keys():
        state[new_names[name]] = state.pop(name)
