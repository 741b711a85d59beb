"""Episode plots and saliency maps. Only ``plot_episode`` needs matplotlib, and it does not use pyplot or its backend."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dueling import validation
from sb3_dueling.batch import map_arrays, to_device, to_numpy
from sb3_dueling.dqn import DuelingDoubleDQN
from sb3_dueling.evaluation import Episode, GreedyEvaluator
from sb3_dueling.history import State
from sb3_dueling.networks import BoardScaler, ImageScaler, center_advantages
from sb3_dueling.policies import convert_to_batch
from sb3_dueling.spaces import Key, get_part, get_subspaces, has_images
from sb3_dueling.type_aliases import Observations

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

FRAME_BRIGHTNESS = 0.55  # so that the red saliency is visible on a white object
MAX_COMPONENT_ROWS = 32  # with more rows, the labels would overlap


def plot_episode(
    model: DuelingDoubleDQN,
    env: GymEnv | str,
    path: str | os.PathLike | None = None,
    *,
    max_steps: int = 1000,
    n_frames: int = 6,
    action_names: Sequence[str] | None = None,
    seed: int | None = None,
) -> "Figure":
    """
    Play a greedy episode, and plot its values, advantages, actions, rewards and observations. Images get saliency maps.

    :param model: The agent
    :param env: An env with the wrappers of the training env. It needs no ``VecNormalize`` if the model has one.
    :param path: Where to save the figure, in the format that its suffix names
    :param max_steps: The episode is truncated after this many steps
    :param n_frames: Number of evenly spaced steps whose saliency is drawn
    :param action_names: A label for each action
    :param seed: Seed for the env
    """
    from matplotlib.figure import Figure

    max_steps = validation.make_integer_check(1)("max_steps", max_steps)
    n_frames = validation.make_integer_check(0)("n_frames", n_frames)
    labels = get_action_labels(model, action_names)
    image_keys = _get_image_keys(model)
    vector_keys = [key for key in get_subspaces(model.observation_space) if key not in image_keys]
    image_keys = image_keys if n_frames else []
    (episode,) = GreedyEvaluator(model, env).run_episodes(
        1, max_steps, seed, keep_observations=bool(image_keys or vector_keys)
    )
    steps = np.unique(np.linspace(0, len(episode.actions) - 1, n_frames).round().astype(int)).tolist()
    components = _get_observation_components(episode, vector_keys)

    row_heights = [1.7, 1.1 + 0.17 * min(len(labels), 20), 0.75]
    if components:
        row_heights.append(0.5 + 0.17 * min(len(components), MAX_COMPONENT_ROWS))
    heights = [sum(row_heights)] + [3.0] * len(image_keys)
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    axes = list(panels[0].subplots(len(row_heights), sharex=True, height_ratios=row_heights))
    _draw_curves(axes[:3], episode, labels, model.policy.q_net.actions.part_offsets)
    if components:
        _draw_components(axes[3], components)
    axes[-1].set_xlabel("step")
    for panel, key in zip(panels[1:], image_keys, strict=True):
        _draw_saliency(panel, model, episode, steps, key)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return figure


def saliency_maps(
    model: DuelingDoubleDQN,
    observation: object,
    action: ArrayLike | None = None,
    *,
    state: State | None = None,
    episode_start: ArrayLike | None = None,
) -> tuple[Observations, Observations]:
    """
    |dV/ds| and |dA(s, a)/ds|, as in the dueling paper. Each has the shape of the model's observation space.

    A is centered on its mean over actions, regardless of ``dueling``: under ``"max"`` the best action's is always 0.

    :param model: The agent
    :param observation: One observation, as ``predict`` takes it. The maps of its discrete parts are 0.
    :param action: The action a, by default the one with the highest Q
    :param state: As in ``predict``, like ``episode_start``. The maps cover ``observation``, and not the earlier ones.
    """
    batch, batch_size, vectorized = convert_to_batch(observation, model.policy)
    if vectorized:
        raise ValueError(f"`observation` must be a single observation, not a batch of {batch_size}.")
    actions = model.policy.q_net.actions
    choices = None
    if action is not None:
        if np.size(action) != len(actions.part_sizes):
            validation.raise_invalid_value("action", action, f"one of {model.action_space}")
        parts = zip(np.ravel(action).tolist(), actions.part_starts.tolist(), actions.part_sizes, strict=True)
        choices = actions.part_offsets + [
            validation.make_integer_check(low, low + size - 1)("action", choice) - low for choice, low, size in parts
        ]

    def make_differentiable(tensor: th.Tensor) -> th.Tensor:
        # The network subtracts a large offset before it rounds to float32.
        needs_float64 = tensor.element_size() >= 4 and tensor.dtype != th.float32
        return tensor.to(th.float64 if needs_float64 else th.float32).requires_grad_()

    encoder = model.policy.encoder
    _, state = encoder.encode_arguments(batch, 1, state, episode_start)
    device_state = tuple(to_device(array, model.device) for array in state or ())
    inputs = map_arrays(make_differentiable, to_device(batch, model.device))
    model.policy.set_training_mode(False)

    def compute_saliency(output: th.Tensor) -> Observations:
        # Unlike backward(), this does not modify the weights' gradients.
        return map_arrays(
            lambda part: to_numpy(th.autograd.grad(output, part, retain_graph=True, materialize_grads=True)[0][0].abs()),
            inputs,
        )

    with th.enable_grad():
        value, advantages = model.policy.q_net.value_and_advantages(encoder.encode(inputs, device_state))
        advantages = center_advantages(advantages, "mean")[0]
        advantage = advantages.max() if choices is None else advantages[choices].mean()
        return compute_saliency(value[0, 0]), compute_saliency(advantage)


def get_action_labels(model: DuelingDoubleDQN, action_names: Sequence[str] | None) -> list[str]:
    """Return the validated ``action_names``, or the actions' numbers if it is None."""
    actions = model.policy.q_net.actions
    if action_names is None:
        prefixes = [""] if actions.is_discrete else [f"part {part}: " for part in range(len(actions.part_sizes))]
        parts = zip(prefixes, actions.part_starts, actions.part_sizes, strict=True)
        return [f"{prefix}{start + index}" for prefix, start, size in parts for index in range(size)]
    if not isinstance(action_names, list | tuple | np.ndarray) or len(action_names) != actions.n_choices:
        validation.raise_invalid_value(
            "action_names", action_names, f"a list of {actions.n_choices} names, one for each action"
        )
    return [str(name) for name in action_names]


def _get_image_keys(model: DuelingDoubleDQN) -> list[Key]:
    subspaces = get_subspaces(model.observation_space).items()
    scalers = model.policy.q_net.image_scalers
    return [key for key, space in subspaces if key in scalers or has_images(space, model.policy.normalize_images)]


def _get_observation_components(episode: Episode, keys: list[Key]) -> list[tuple[str, np.ndarray]]:
    """Return the name of each scalar component under ``keys``, and its value at each step."""
    components = []
    for key in keys:
        part = np.array([get_part(observation, key) for observation in episode.observations])
        for index in np.ndindex(part.shape[1:]):
            components.append((f"{'obs' if key is None else key}{list(index) or ''}", part[(slice(None), *index)]))
    return components


def _draw_components(axis: "Axes", components: list[tuple[str, np.ndarray]]) -> None:
    """Each row is normalized separately, since components may differ in magnitude. A constant row is gray."""
    from matplotlib import colormaps

    # Adding 0.0 converts -0.0, which would print its sign.
    visible_rows = [(name, row.astype(float) + 0.0) for name, row in components[:MAX_COMPONENT_ROWS]]
    intensities = [_normalize_range(row) if np.ptp(row) else np.full(len(row), np.nan) for _, row in visible_rows]
    axis.imshow(
        intensities, colormaps["viridis"].with_extremes(bad="0.6"), vmin=0, vmax=1, aspect="auto", interpolation="nearest"
    )
    axis.set_yticks(range(len(visible_rows)), [name for name, _ in visible_rows], parse_math=False)
    ranges = [f"{row.min():.3g} to {row.max():.3g}" if np.ptp(row) else f"always {row[0]:.3g}" for _, row in visible_rows]
    axis.secondary_yaxis("right").set_yticks(range(len(visible_rows)), ranges, fontsize="small")
    is_truncated = len(visible_rows) < len(components)
    axis.set_ylabel(f"observation\n(first {len(visible_rows)} of {len(components)})" if is_truncated else "observation")


def _draw_curves(axes: list["Axes"], episode: Episode, labels: list[str], offsets: np.ndarray) -> None:
    from matplotlib import colormaps

    value_axis, advantage_axis, reward_axis = axes
    steps = np.arange(len(episode.actions))
    marker = "." if len(steps) <= 50 else ""
    value_axis.plot(steps, episode.values, marker=marker, label="V")
    value_axis.plot(steps, episode.q_values, marker=marker, linestyle="--", label="Q of the chosen action")
    value_axis.set_ylabel("value")
    value_axis.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderaxespad=0)

    advantages = np.array(episode.advantages).T
    max_magnitude = np.nanmax(np.abs(advantages)) or 1.0
    colormap = colormaps["RdBu_r"].with_extremes(bad="0.6")
    image = advantage_axis.imshow(
        advantages, colormap, vmin=-max_magnitude, vmax=max_magnitude, aspect="auto", interpolation="nearest"
    )
    selected_rows = np.array(episode.actions).reshape(len(steps), -1) + offsets
    advantage_axis.scatter(
        steps.repeat(len(offsets)), selected_rows.ravel(), s=np.clip(1500 / len(steps), 2, 25), color="black", linewidths=0
    )
    ticks = range(0, len(labels), math.ceil(len(labels) / 20))
    advantage_axis.set_yticks(ticks, [labels[index] for index in ticks], parse_math=False)
    advantage_axis.set_ylabel("action\n(dot: chosen)")
    advantage_axis.figure.colorbar(image, cax=advantage_axis.inset_axes((1.015, 0, 0.02, 1)), label="advantage")

    reward_axis.stairs(episode.rewards, np.arange(len(steps) + 1) - 0.5, color="0.5", fill=True)
    reward_axis.set_ylabel("reward")
    reward_axis.locator_params("x", integer=True, min_n_ticks=1)


def _draw_saliency(panel: "SubFigure", model: DuelingDoubleDQN, episode: Episode, steps: list[int], key: Key) -> None:
    scaler = model.policy.q_net.image_scalers.get(key)

    def to_channels_first(observation: Observations) -> np.ndarray:
        part = get_part(observation, key)
        # The network's own scaler may have the shape of a history window.
        if isinstance(scaler, BoardScaler):
            return np.moveaxis(BoardScaler(part.shape, scaler.has_channels_first).to_channels_last(part[None])[0], -1, 0)
        if scaler is None:
            return part
        return ImageScaler(get_subspaces(model.observation_space)[key], None).to_channels_first(part[None])[0]

    axes = panel.subplots(2, len(steps), squeeze=False, subplot_kw=dict(xticks=[], yticks=[]))
    for column, step in zip(axes.T, steps, strict=True):
        observation = episode.observations[step]
        frame = FRAME_BRIGHTNESS * _to_grayscale(to_channels_first(observation), isinstance(scaler, BoardScaler))
        action = episode.actions[step] + model.policy.q_net.actions.part_starts
        maps = saliency_maps(model, observation, action, state=episode.states[step])
        for axis, saliency in zip(column, maps, strict=True):
            # The paper's colors: the frame in green and blue, the saliency in red.
            axis.imshow(
                np.dstack([_normalize_range(to_channels_first(saliency).sum(0)), frame, frame]), interpolation="nearest"
            )
        column[0].set_title(f"step {step}", fontsize="medium")
    axes[0, 0].set_ylabel("value")
    axes[1, 0].set_ylabel("advantage")
    panel.suptitle("Saliency (red)" if key is None else f"Saliency (red) of {key}", fontsize="medium", parse_math=False)


def _to_grayscale(image: np.ndarray, is_board: bool) -> np.ndarray:
    """Return the latest frame of a stack, or a board with an intensity for each channel."""
    if is_board:
        intensities = np.linspace(1, 0.4, len(image))[:, None, None]
        return _normalize_range((image * intensities).max(0))
    return _normalize_range(image[-3:].mean(0) if len(image) % 3 == 0 else image[-1])


def _normalize_range(image: np.ndarray) -> np.ndarray:
    image = image.astype(float) - image.min()
    return image / (image.max() or 1.0)
