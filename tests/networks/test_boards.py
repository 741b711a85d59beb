"""Every policy reads a board with the same extractor, whatever its layout."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import STABLE_ADAM_KWARGS, VECTOR, RandomEnv, make_small_model, train_and_compare

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.networks import GridCNN, SmallCNN
from sb3_dueling.policies import GridPolicy, MultiInputPolicy

PLANES = spaces.Box(0, 1, (3, 8, 8))
BOARDS = dict(
    channels_first=PLANES,
    channels_last=spaces.Box(0, 1, (6, 7, 2), np.int8),
    two_axes=spaces.Box(-1, 3, (5, 6), np.int64),
    binary=spaces.MultiBinary((2, 5, 6)),
)
LINE_KWARGS = dict(filters=20, maps=2, kernel_size=5, line_features=3)
TWO_BOARDS = spaces.Dict(a=BOARDS["channels_last"], b=VECTOR, c=PLANES, d=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 8, 8), (8, 8, 3)),
        ((2, 6, 7), (6, 7, 2)),
        ((6, 7, 2), (6, 7, 2)),
        ((8, 8, 20), (8, 8, 20)),
        ((20, 8, 8), (8, 8, 20)),
    ],
)
def test_grid_policy_finds_the_channel_axis(shape, expected):
    model = make_small_model(RandomEnv(spaces.Box(0, 1, shape)), policy="GridPolicy")
    assert model.q_net.features_extractor.scaler.shape == expected


def test_both_layouts_give_the_same_features():
    first = GridCNN(spaces.Box(0, 1, (2, 6, 7)), channels_first=True)
    last = GridCNN(spaces.Box(0, 1, (6, 7, 2)))
    last.load_state_dict(first.state_dict())
    boards = th.rand(4, 2, 6, 7)
    th.testing.assert_close(first(boards), last(boards.permute(0, 2, 3, 1)))


@pytest.mark.parametrize("space", BOARDS.values(), ids=BOARDS)
def test_cnn_policy_equals_grid_policy_on_a_board(space):
    cnn, grid = (
        DuelingDoubleDQN(name, RandomEnv(space), seed=0, device="cpu").learn(150) for name in ("CnnPolicy", "GridPolicy")
    )
    th.testing.assert_close(cnn.policy.state_dict(), grid.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("space", "extractor_kwargs"), [(PLANES, dict(filters=(4, 4))), (spaces.Box(0, 1000, (3, 8, 8)), {})])
def test_cnn_policy_keeps_small_cnn_for_its_arguments_and_for_large_values(space, extractor_kwargs):
    model = make_small_model(
        RandomEnv(space), policy="CnnPolicy", policy_kwargs=dict(features_extractor_kwargs=extractor_kwargs)
    )
    assert type(model.q_net.features_extractor) is SmallCNN


@pytest.mark.parametrize(
    ("policy", "space"), [*(("CnnPolicy", space) for space in BOARDS.values()), ("MultiInputPolicy", TWO_BOARDS)]
)
def test_numba_backend_matches_eager(policy, space):
    settings = dict(policy=policy, policy_kwargs=STABLE_ADAM_KWARGS, learning_starts=1000)
    fast, eager = (make_small_model(RandomEnv(space), accelerate=flag, **settings).learn(50) for flag in (True, False))
    train_and_compare(fast, eager)
    assert fast._learners.get_learner(fast.policy).name == "Numba"
    assert not fast.get_config().context.uses_images


@pytest.mark.parametrize(
    ("policy", "space", "extractor_kwargs"),
    [
        *(("CnnPolicy", space, LINE_KWARGS) for space in BOARDS.values()),
        ("CnnPolicy", spaces.Box(0, 1, (2, 2), np.int8), dict(kernel_size=7, line_features=16, maps=0)),
        ("CnnPolicy", PLANES, dict(kernel_size=5)),
        ("CnnPolicy", PLANES, dict(kernel_size=1)),
        ("MultiInputPolicy", TWO_BOARDS, dict(grid_kwargs=LINE_KWARGS)),
    ],
)
def test_numba_backend_matches_eager_with_line_features_or_another_kernel_size(policy, space, extractor_kwargs):
    policy_kwargs = STABLE_ADAM_KWARGS | dict(features_extractor_kwargs=extractor_kwargs)
    settings = dict(policy=policy, policy_kwargs=policy_kwargs, learning_starts=1000)
    fast, eager = (make_small_model(RandomEnv(space), accelerate=flag, **settings).learn(50) for flag in (True, False))
    train_and_compare(fast, eager)
    assert fast._learners.get_learner(fast.policy).name == "Numba"


@pytest.mark.parametrize("extractor_kwargs", [dict(kernel_size=4), dict(kernel_size=0), dict(line_features=-1)])
def test_grid_cnn_rejects_invalid_argument(extractor_kwargs):
    with pytest.raises(ValueError, match=next(iter(extractor_kwargs))):
        GridCNN(BOARDS["channels_last"], **extractor_kwargs)


@pytest.mark.parametrize(("n_actions", "first_line"), [(7, 6), (6, 0)], ids=["columns", "rows"])
def test_each_line_is_initialized_with_the_same_path_to_its_action(n_actions, first_line):
    space = spaces.Dict(a=VECTOR, b=BOARDS["channels_last"])
    extractor_kwargs = dict(grid_kwargs=LINE_KWARGS)
    policy = MultiInputPolicy(
        space, spaces.Discrete(n_actions), lambda _: 0.0, [2 * (n_actions + 1)], features_extractor_kwargs=extractor_kwargs
    )
    (input_layer,) = policy.q_net.get_linear_layers(0)
    line_weights = input_layer.weight[:, -13 * 3 :].reshape(n_actions + 1, 2, 13, 3)
    output_weights = policy.q_net.head.advantage[0].weight.reshape(n_actions, n_actions + 1, 2)
    for action in range(1, n_actions):
        assert line_weights[action, :, first_line + action].equal(line_weights[0, :, first_line])
        assert output_weights[action, action].equal(output_weights[0, 0])


@pytest.mark.parametrize("policy_kwargs", [dict(net_arch=[]), dict(net_arch=[4]), dict(n_quantiles=3), dict(stream_arch=[16])])
def test_line_features_work_with_other_dense_layers(policy_kwargs):
    space = BOARDS["channels_last"]
    policy = GridPolicy(space, spaces.Discrete(7), lambda _: 0.0, features_extractor_kwargs=LINE_KWARGS, **policy_kwargs)
    assert policy.q_net(th.ones(2, *space.shape)).shape == (2, 7)


@pytest.mark.parametrize(("shape", "extractor_kwargs"), [((5, 5, 5), {}), ((6, 7, 8), dict(channels_first=False))])
def test_history_keeps_the_channel_axis_of_a_board(shape, extractor_kwargs):
    settings = dict(policy="CnnPolicy", history_length=2, policy_kwargs=dict(features_extractor_kwargs=extractor_kwargs))
    model = make_small_model(RandomEnv(spaces.Box(0, 1, shape)), **settings)
    boards = np.random.default_rng(0).integers(2, size=(1, *shape)).astype(np.float32)
    inputs, _ = model.policy.encoder.encode_arguments(boards, 1, None, True)
    planes = model.q_net.features_extractor.scaler(th.from_numpy(inputs)).numpy()
    np.testing.assert_array_equal(planes[..., -shape[2] :], boards)
