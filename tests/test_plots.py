import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from helpers import SPACES, Counter, RandomEnv, make_small_model

from sb3_dueling.networks import GridCNN
from sb3_dueling.plots import FRAME_BRIGHTNESS, MAX_COMPONENT_ROWS, plot_episode, saliency_maps

pytest.importorskip("matplotlib")


def test_curves_match_masked_greedy_episode(tmp_path):
    model = make_small_model(Counter())
    env = Counter(4, rewards=lambda episode, step: step)
    states = np.arange(100, 104, dtype=np.float32)[:, None]
    values, advantages = model.value_and_advantages(states)
    greedy_actions = advantages.argmax(1)
    env.action_masks = lambda: np.arange(2) != greedy_actions[2] if env.steps == 2 else np.ones(2, bool)
    figure = plot_episode(model, env, tmp_path / "new" / "episode.png", action_names=["$\\left$", "right"])

    value_axis, advantage_axis, reward_axis, _ = figure.axes
    actions = np.where(np.arange(4) == 2, 1 - greedy_actions, greedy_actions)
    np.testing.assert_allclose(value_axis.lines[0].get_ydata(), values[:, 0], atol=1e-5)
    np.testing.assert_allclose(value_axis.lines[1].get_ydata(), model.q_values(states)[range(4), actions], atol=1e-5)
    advantages[2, greedy_actions[2]] = np.nan
    np.testing.assert_allclose(advantage_axis.images[0].get_array().filled(np.nan), advantages.T, atol=1e-5)
    assert advantage_axis.collections[0].get_offsets()[:, 1].tolist() == actions.tolist()
    assert [label.get_text() for label in advantage_axis.get_yticklabels()] == ["$\\left$", "right"]
    assert reward_axis.patches[0].get_data().values.tolist() == [1, 2, 3, 4]
    assert (tmp_path / "new" / "episode.png").read_bytes().startswith(b"\x89PNG")


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_yticklabels()]


def test_each_observation_component_is_normalized_separately():
    space = spaces.Box(-np.inf, np.inf, (3,))
    env = TransformObservation(Counter(3), lambda count: np.float32([count[0], (count[0] - 100) ** 2 / -1000, 7]), space)
    axis = plot_episode(make_small_model(env), env, n_frames=0).axes[3]
    expected = [[0, 0.5, 1], [1, 0.75, 0], [np.nan] * 3]
    np.testing.assert_allclose(axis.images[0].get_array().filled(np.nan), expected, atol=1e-6)
    assert get_tick_labels(axis) == ["obs[0]", "obs[1]", "obs[2]"]
    assert get_tick_labels(axis.child_axes[0]) == ["100 to 102", "-0.004 to 0", "always 7"]


@pytest.mark.parametrize(
    ("space", "names"),
    [
        ("discrete", ["obs"]),
        ("multi_binary", ["obs[0]", "obs[1]", "obs[2]", "obs[3]"]),
        ("matrix", [f"obs[{row}, {column}]" for row in range(2) for column in range(3)]),
        ("dict", ["a[0]", "a[1]", "a[2]", "b", "c[0]", "c[1]"]),
        ("dict_image", ["a[0]", "a[1]", "a[2]"]),
        ("image", []),
    ],
)
@pytest.mark.parametrize("max_steps", [1, 5])
def test_every_non_image_component_has_a_row(space, names, max_steps):
    figure = plot_episode(
        make_small_model(RandomEnv(SPACES[space])), RandomEnv(SPACES[space]), max_steps=max_steps, n_frames=0, seed=0
    )
    assert [name for axis in figure.axes[3:] for name in get_tick_labels(axis)] == names


def test_label_reports_omitted_components():
    env = RandomEnv(spaces.Box(0, 1, (100,)))
    axis = plot_episode(make_small_model(env), env).axes[3]
    assert len(get_tick_labels(axis)) == MAX_COMPONENT_ROWS
    assert f"first {MAX_COMPONENT_ROWS} of 100" in axis.get_ylabel()


def make_linear_model(space, **policy_kwargs):
    """V is 255 times the first input; A is (0, 6, 0) times 255 times the second."""
    policy_kwargs |= dict(net_arch=[], stream_arch=[], layer_norm=False)
    model = make_small_model(RandomEnv(space, spaces.Discrete(3, start=-1)), policy="MlpPolicy", policy_kwargs=policy_kwargs)
    head = model.q_net.q_net[-1]
    with th.no_grad():
        for parameter in head.parameters():
            parameter.zero_()
        head.value[0].weight[0, 0] = -255
        head.advantage[0].weight[1, 1] = 6 * 255
    return model


@pytest.mark.parametrize("dueling", ["mean", "max", "sum"])
def test_saliency_is_the_gradient_magnitude_of_each_stream(dueling):
    model = make_linear_model(spaces.Box(0, 255, (2, 2, 1), np.uint8), dueling=dueling)
    observation = np.ones((2, 2, 1), np.uint8)
    with th.no_grad():
        value, advantage = saliency_maps(model, observation)
    np.testing.assert_allclose(value, [[[1, 0], [0, 0]]], atol=1e-6)
    np.testing.assert_allclose(advantage, [[[0, 4], [0, 0]]], atol=1e-6)  # 6 minus the mean of 2
    assert saliency_maps(model, observation, action=-1)[1].max() == pytest.approx(2)
    with pytest.raises(ValueError, match="action=2"):
        saliency_maps(model, observation, action=2)
    with pytest.raises(ValueError, match="not a batch"):
        saliency_maps(model, observation[None])


def test_saliency_is_drawn_in_red_over_the_frame():
    space = spaces.Box(0, 255, (2, 2, 1), np.uint8)
    env = RandomEnv(space, spaces.Discrete(3, start=-1))
    figure = plot_episode(make_linear_model(space), env, max_steps=1, seed=0)
    value, advantage = (axis.images[0].get_array() for axis in figure.subfigs[1].axes)
    assert (value[..., 0].tolist(), advantage[..., 0].tolist()) == ([[1, 0], [0, 0]], [[0, 1], [0, 0]])
    frame = env.reset(seed=0)[0][..., 0]
    np.testing.assert_allclose(value[..., 1], FRAME_BRIGHTNESS * (frame - frame.min()) / np.ptp(frame))


@pytest.mark.parametrize(
    ("space", "settings", "shapes"),
    [
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 255, (36, 40, 3), np.uint8)), {}, [(36, 40, 3)] * 4),
        (SPACES["board"], dict(policy="CnnPolicy", policy_kwargs=dict(features_extractor_class=GridCNN)), [(5, 4, 3)] * 4),
        (SPACES["discrete"], dict(policy_kwargs=dict(dueling=False)), []),
    ],
)
def test_every_image_gets_two_rows(space, settings, shapes):
    figure = plot_episode(make_small_model(RandomEnv(space), **settings), RandomEnv(space), n_frames=2, seed=0)
    assert [axis.images[0].get_array().shape for panel in figure.subfigs[1:] for axis in panel.axes] == shapes


@pytest.mark.parametrize(
    "arguments", [dict(action_names=["one"]), dict(action_names="ab"), dict(n_frames=-1), dict(max_steps=0)]
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        plot_episode(make_small_model(Counter()), Counter(), **arguments)


def test_matplotlib_and_onnx_are_optional():
    script = """
import sys
sys.modules.update(matplotlib=None, onnx=None, onnxscript=None)
import pytest, sb3_dueling.export
from sb3_dueling.callbacks import EpisodePlotCallback, OverestimationCallback
OverestimationCallback()
pytest.raises(ImportError, EpisodePlotCallback).match("matplotlib")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 2), (2, 6, 7, 3)])
def test_images_of_any_layout_are_not_transposed(shape):
    space = spaces.Box(0, 1, shape)
    figure = plot_episode(make_small_model(RandomEnv(space), policy="CnnPolicy"), RandomEnv(space), n_frames=1)
    assert figure.axes[-1].images[0].get_array().shape == (6, 7, 3)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (6, 7)), spaces.Box(0, 1, (2, 6, 7)), spaces.Dict(a=spaces.Box(0, 1, (6, 7, 2)))]
)
def test_board_saliency_has_board_shape(space):
    model = make_small_model(RandomEnv(space), policy="MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy")
    images = [image for axis in plot_episode(model, RandomEnv(space), seed=0).axes for image in axis.images]
    assert {image.get_array().shape for image in images if image.get_array().ndim == 3} == {(6, 7, 3)}


def test_saliency_keeps_the_precision_of_float64_inputs():
    model = make_small_model(RandomEnv(spaces.Box(1.7e9, 1.7e9 + 10, (1,), np.float64))).learn(40)
    assert len({saliency_maps(model, np.array([1.7e9 + offset]))[0].item() for offset in (1, 5, 9)}) == 3
