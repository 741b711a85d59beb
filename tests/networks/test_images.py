"""CnnPolicy and Dict observations accept any image, also with the Numba backend."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation
from helpers import STABLE_ADAM_KWARGS, VECTOR, RandomEnv, flatten_parameters, make_small_model, train_and_compare
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import NatureCNN

from benchmarks.suite.pixels import Catch
from sb3_dueling import CnnPolicy, DuelingDoubleDQN
from sb3_dueling.learners.numba.convolutions import ConvolutionExtractor
from sb3_dueling.networks import ImageScaler, ImpalaCNN, NatureConvolutions
from sb3_dueling.policies import build_policy


def make_uint8_space(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


IMAGES = dict(
    minigrid=make_uint8_space(7, 7, 3),
    codes=make_uint8_space(7, 7, 3, high=20),
    board=spaces.Box(-1, 20, (6, 7), np.int8),
    planes=spaces.MultiBinary((6, 7, 2)),
    odd_gray=make_uint8_space(1, 33, 18),
    floats_last=spaces.Box(0, 1, (21, 21, 3), np.float64),
    stacked_color=make_uint8_space(2, 16, 17, 3),
    pooled=make_uint8_space(50, 101, 1),
    odd_in_both_layers=make_uint8_space(2, 35, 39),
    padded_height=make_uint8_space(2, 35, 36),
)


def make_backend_pair(space, **extractor_kwargs):
    """Return two equal CnnPolicy models with filled buffers: one with the Numba backend, and an eager one."""
    policy_kwargs = STABLE_ADAM_KWARGS | dict(features_extractor_kwargs=extractor_kwargs)
    settings = dict(policy="CnnPolicy", learning_starts=100, policy_kwargs=policy_kwargs)
    return [make_small_model(RandomEnv(space), accelerate=accelerate, **settings).learn(40) for accelerate in (True, False)]


def assert_backends_match(accelerated, eager):
    train_and_compare(accelerated, eager, steps=4)
    assert type(accelerated._learners.learner.backprop.online.extractor) is ConvolutionExtractor
    images = accelerated.replay_buffer.sample_batch(3)[0].observations
    np.testing.assert_allclose(
        *(model._learners.learner.compute_action_scores(images) for model in (accelerated, eager)), atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "filters"),
    [*((name, (5, 16)) for name in IMAGES), ("odd_in_both_layers", (16, 32)), ("pooled", (32, 83, 3)), ("board", (48,))],
)
def test_numba_convolutions_match_eager(name, filters):
    assert_backends_match(*make_backend_pair(IMAGES[name], filters=filters, features_dim=7 if name == "codes" else None))


@pytest.mark.parametrize(("shape", "padding"), [((2, 52, 56), (0, 0)), ((2, 50, 53), (1, 2))])
def test_numba_convolutions_match_eager_with_first_stride_4(shape, padding):
    accelerated, eager = make_backend_pair(make_uint8_space(*shape), filters=(5, 16), first_stride=4)
    convolution = accelerated.q_net.features_extractor.cnn[0]
    assert convolution.stride == (4, 4)
    assert convolution.padding == padding
    assert_backends_match(accelerated, eager)


@pytest.mark.parametrize(("height", "width"), [(64, 64), (84, 84), (50, 53)])
def test_every_pixel_affects_the_default_features(height, width):
    th.manual_seed(0)
    extractor = CnnPolicy(make_uint8_space(1, height, width), spaces.Discrete(2), lambda _: 0.0).q_net.features_extractor
    assert extractor.scaler.block == (1, 1)
    # GroupNorm's statistics would give a gradient even to a pixel outside of every feature's receptive field.
    extractor.cnn = th.nn.Sequential(*(layer for layer in extractor.cnn if not isinstance(layer, th.nn.GroupNorm)))
    images = th.randn(8, 1, height, width, requires_grad=True)
    (gradients,) = th.autograd.grad(extractor(images).sum(), images)
    assert (gradients != 0).any(0).all()


def test_images_in_a_dict_are_not_pooled():
    space = spaces.Dict(large=make_uint8_space(4, 84, 84), small=make_uint8_space(1, 20, 20))
    extractors = DuelingDoubleDQN("MultiInputPolicy", RandomEnv(space), device="cpu").q_net.features_extractor.extractors
    assert [(each.scaler.block, each.cnn[0].stride) for each in extractors.values()] == [((1, 1), (4, 4)), ((1, 1), (2, 2))]


def test_saved_architecture_without_first_stride_keeps_stride_2(tmp_path):
    env = RandomEnv(make_uint8_space(1, 64, 64))
    assert make_small_model(env, policy="CnnPolicy").q_net.features_extractor.cnn[0].stride == (4, 4)

    # Reproduce a file from before first_stride: the old defaults are in _architecture, and none in policy_kwargs.
    model = make_small_model(env, policy="CnnPolicy")
    extractor_defaults = model._architecture["features_extractor_kwargs"]
    del extractor_defaults["first_stride"]
    extractor_defaults["max_side"] = 48
    model.policy = build_policy(
        CnnPolicy, model._architecture, model.observation_space, model.action_space, model.lr_schedule, **model.policy_kwargs
    )
    model.save(tmp_path / "model")

    loaded = DuelingDoubleDQN.load(tmp_path / "model", device="cpu")
    assert "first_stride" not in loaded._architecture["features_extractor_kwargs"]
    assert loaded.q_net.features_extractor.cnn[0].stride == (2, 2)
    assert loaded.q_net.features_extractor.scaler.block == (2, 2)
    images = th.rand(2, 1, 64, 64) * 255
    assert loaded.q_net(images).equal(model.policy.q_net(images))


@pytest.mark.parametrize(("halved_from", "side"), [(16, 9), (9, 4), (43, 42)])
def test_halved_from_sets_feature_map_size(halved_from, side):
    # The side goes 42 -> 20 -> 9 -> 4.
    accelerated, eager = make_backend_pair(make_uint8_space(4, 42, 42), filters=(4, 4, 5), halved_from=halved_from)
    assert accelerated.q_net.features_dim == 5 * side * side
    train_and_compare(accelerated, eager, steps=4)


def test_dict_images_use_a_cnn_and_vectors_are_standardized():
    space = spaces.Dict(a=IMAGES["floats_last"], b=spaces.Box(1000, 3000, (2,)), c=IMAGES["minigrid"], d=VECTOR)
    settings = dict(learning_starts=100, policy_kwargs=STABLE_ADAM_KWARGS)
    accelerated, eager = (
        make_small_model(RandomEnv(space), accelerate=accelerate, **settings).learn(40) for accelerate in (True, False)
    )
    train_and_compare(accelerated, eager, steps=4)
    assert accelerated.q_net.features_dim == 128 + 2 + 128 + 3
    assert accelerated.q_net.scaler.shift[127:131].tolist() == pytest.approx([0, 2000, 2000, 0], rel=0.15)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((6, 7), (1, 6, 7)),
        ((7, 7, 12), (12, 7, 7)),
        ((12, 7, 7), (12, 7, 7)),
        ((4, 84, 84), (4, 42, 42)),
        ((4, 30, 40, 3), (12, 30, 40)),
        ((480, 640, 3), (3, 48, 46)),
    ],
)
def test_image_scaler_detects_channels_and_pools_above_max_side(shape, expected):
    assert ImageScaler(spaces.Box(0, 1, shape), 48)(th.zeros(2, *shape)).shape == (2, *expected)


def test_image_scaler_ignores_outlier_image():
    th.manual_seed(0)
    images = th.randn(100, 1, 5, 5)
    scaler = ImageScaler(spaces.Box(0, 1, (1, 5, 5)), 48)
    images[7, 0, 2, 2] = -9999
    scaler.fit(images)
    assert scaler.scale.item() == pytest.approx(1, abs=0.1)
    assert scaler.shift.abs().max() < 0.5


def test_image_scaler_subtracts_background_and_is_unit_invariant():
    images = th.full((50, 2, 5, 5), 0.3)
    images[range(50), 0, th.arange(50) % 5, th.arange(50) // 10] = 0.9
    outputs = []
    for unit in (1, 1e-4):
        scaler = ImageScaler(spaces.Box(0, 1, (2, 5, 5)), 48)
        scaler.fit(unit * images)
        outputs.append(scaler(unit * images))
    th.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    assert outputs[0][:, 0].std() == pytest.approx(1)
    assert outputs[0][:, 1].abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(2, 12, 12), (2, 13, 10)])
def test_impala_patches_keep_every_pixel(shape):
    extractor = ImpalaCNN(spaces.Box(0, 1, shape), filters=(4,), patch_size=3, group_norm=False)
    images = th.rand(1, *shape) + 1
    assert extractor(images).shape == (1, extractor.features_dim)
    extractor.cnn = th.nn.Identity()
    patches = extractor(images)
    assert patches.shape[1] == 18
    assert patches[patches > 0].sort().values.equal(images.flatten().sort().values)


@pytest.mark.parametrize("policy", ["CnnPolicy", "ImpalaCnnPolicy"])
def test_large_frame_builds_small_network_that_trains_and_loads(policy, tmp_path):
    env = RandomEnv(make_uint8_space(480, 640, 3))
    model = DuelingDoubleDQN(policy, env, learning_starts=4, batch_size=2, device="cpu")
    initial_parameters = flatten_parameters(model.q_net)
    image = env.observation_space.sample()
    assert len(initial_parameters) < 3e6
    assert not flatten_parameters(model.learn(8).q_net).equal(initial_parameters)
    model.save(tmp_path / "model")
    assert (DuelingDoubleDQN.load(tmp_path / "model", device="cpu").q_values(image) == model.q_values(image)).all()


@pytest.mark.parametrize(
    ("policy", "space", "suggested_policy"),
    [
        ("CnnPolicy", VECTOR, "MlpPolicy"),
        *((policy, IMAGES["minigrid"], "CnnPolicy") for policy in ("GridPolicy", "NatureCnnPolicy")),
    ],
)
def test_policy_suggested_by_error_message_trains(policy, space, suggested_policy):
    with pytest.raises(ValueError, match=f'"{suggested_policy}"'):
        DuelingDoubleDQN(policy, RandomEnv(space))
    assert make_small_model(RandomEnv(space), policy=suggested_policy).learn(20)._n_updates


def test_image_defaults_depend_on_the_extractor():
    def get_batch_size(policy, space):
        return DuelingDoubleDQN(policy, RandomEnv(space)).batch_size

    assert get_batch_size("MlpPolicy", IMAGES["minigrid"]) == get_batch_size("MlpPolicy", VECTOR) == 64
    assert (
        get_batch_size("MultiInputPolicy", spaces.Dict(a=IMAGES["floats_last"]))
        == get_batch_size("CnnPolicy", IMAGES["minigrid"])
        == 32
    )


def test_mlp_standardizes_uint8_image_like_flattened_observation():
    def get_standardized_inputs(env):
        model = make_small_model(env, policy="MlpPolicy", learning_starts=100).learn(104)
        features = model.q_net.extract_features(
            th.tensor(model.replay_buffer.observations[:5, 0]), model.q_net.features_extractor
        )
        return model.q_net.scaler(features)

    th.testing.assert_close(
        get_standardized_inputs(Catch(12)), get_standardized_inputs(FlattenObservation(Catch(12))), atol=1e-4, rtol=0
    )


def test_defaults_learn_catch():
    model = DuelingDoubleDQN("CnnPolicy", Catch(16), seed=0, device="cpu").learn(6000)
    assert evaluate_policy(model, make_vec_env(lambda: Catch(16), 10, seed=1), 100)[0] > 0.8  # random play scores -0.1


@pytest.mark.parametrize("extractor_class", [NatureConvolutions, NatureCNN])
@pytest.mark.parametrize("shape", [(2, 52, 45), (36, 36, 1)])
def test_numba_nature_network_matches_eager(extractor_class, shape):
    policy_kwargs = STABLE_ADAM_KWARGS | dict(features_extractor_class=extractor_class, stream_arch=[8])
    settings = dict(policy="NatureCnnPolicy", learning_starts=100, policy_kwargs=policy_kwargs)
    envs = {accelerate: RandomEnv(make_uint8_space(*shape)) for accelerate in (True, False)}
    assert_backends_match(*(make_small_model(env, accelerate=key, **settings).learn(40) for key, env in envs.items()))


@pytest.mark.parametrize("shape", [(3, 47, 39), (40, 38, 37)])
def test_numba_nature_network_matches_eager_on_float_images(shape):
    policy_kwargs = STABLE_ADAM_KWARGS | dict(normalize_images=False, stream_arch=[8])
    settings = dict(policy="NatureCnnPolicy", learning_starts=100, policy_kwargs=policy_kwargs)
    envs = {accelerate: RandomEnv(spaces.Box(-1, 1, shape, np.float64)) for accelerate in (True, False)}
    train_and_compare(*(make_small_model(env, accelerate=key, **settings).learn(40) for key, env in envs.items()), steps=4)


class DoubledSequential(th.nn.Sequential):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("name", "replace_module"),
    [("linear", lambda _: th.nn.Identity()), ("cnn", lambda layers: DoubledSequential(*layers))],
    ids=["identity", "sequential_subclass"],
)
def test_nature_network_with_replaced_container_matches_eager(name, replace_module):
    settings = dict(policy="NatureCnnPolicy", learning_starts=100, policy_kwargs=STABLE_ADAM_KWARGS | dict(stream_arch=[8]))
    models = [make_small_model(RandomEnv(make_uint8_space(1, 36, 36)), accelerate=key, **settings) for key in (True, False)]
    for model in models:
        for network in (model.q_net, model.q_net_target):
            setattr(network.features_extractor, name, replace_module(getattr(network.features_extractor, name)))
    train_and_compare(*(model.learn(40) for model in models), steps=4)
