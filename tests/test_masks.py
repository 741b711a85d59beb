import copy
import io
import pickle
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from helpers import FIXTURES, Counter, RandomEnv, Strict, add_step, get_policy_name, legal_in, make_small_model
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, td
from sb3_dueling.export import export_onnx
from sb3_dueling.masks import VecMaskedObservations
from sb3_dueling.vec_envs import GymnasiumVecEnv


@pytest.mark.parametrize(
    ("vec_env_cls", "options"),
    [(DummyVecEnv, {}), (DummyVecEnv, dict(accelerate=False)), (DummyVecEnv, dict(bfloat16=True)), (SubprocVecEnv, {})],
)
def test_masks_apply_to_actions_and_n_step_targets(vec_env_cls, options, tmp_path):
    class LocalEnv(Strict):
        """Like a class in the user's script, a worker cannot pickle it."""

    env = vec_env_cls([LocalEnv, Strict])
    model = (
        make_small_model(env, n_steps=3, exploration_max_hold=20, exploration_final_eps=0.5, **options).learn(100).learn(60)
    )
    env.close()
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    sample = model.replay_buffer.sample(500)
    states = sample.next_observations[:, 0].numpy()
    assert (states % 100 == 5).any()  # at the time limit
    np.testing.assert_array_equal(sample.next_masks, legal_in(states))


@pytest.mark.parametrize("accelerate", [True, False])
def test_mask_applies_to_target_but_not_advantage_mean(accelerate):
    env = Counter()
    env.action_space = spaces.Discrete(3)
    model = make_small_model(
        env, gamma=1, learning_rate=0, policy_kwargs=dict(net_arch=[], layer_norm=False), accelerate=accelerate
    )
    for network, q_values in ((model.q_net, [9, 1, 2]), (model.q_net_target, [7, 3, 5])):
        for parameter in network.parameters():
            parameter.data.zero_()
        network.q_net[-1].value[0].bias.data += np.mean(q_values)
        network.q_net[-1].advantage[0].bias.data += th.tensor(q_values)
    add_step(model.replay_buffer, 0)
    model.replay_buffer.columns["next_masks"][0] = [False, True, True]
    model.train(1, 1)
    assert model.logger.name_to_value["train/td_error"] == pytest.approx(9 - 5)


def test_predict_accepts_masks():
    model = make_small_model(Strict())
    states = np.arange(40, dtype=np.float32)[:, None]
    masks = legal_in(states[:, 0])
    model.exploration_rate = 0.5
    assert masks[np.arange(40), model.predict(states, action_masks=masks)[0]].all()
    expected = np.where(masks, model.q_values(states), -np.inf).argmax(1)
    np.testing.assert_array_equal(model.predict(states, deterministic=True, action_masks=masks)[0], expected)
    assert model.predict(states[0], action_masks=[0, 0, 1, 0])[0] == 2
    with pytest.raises(ValueError, match="shape"):
        model.predict(states[0], action_masks=[1, 1])


def test_evaluation_tools_apply_masks():
    callback = MaskableEvalCallback(make_vec_env(Strict), eval_freq=20, n_eval_episodes=2, verbose=0)
    model = make_small_model(Strict()).learn(40, callback)
    assert np.isfinite(callback.last_mean_reward)
    masked = evaluate_masked(model, Monitor(Strict()), 6)
    assert evaluate_policy(model, VecMaskedObservations(make_vec_env(Strict)), 6) == masked


def test_action_masker_on_taxi():
    name = next(name for name in gym.registry if name.startswith("Taxi"))
    env = ActionMasker(gym.make(name), lambda env: env.unwrapped.action_mask(env.unwrapped.s))
    buffer = make_small_model(env).learn(300).replay_buffer
    states = buffer.observations[:300, 0, 0]
    actions = buffer.actions[:300, 0, 0]
    assert all(env.unwrapped.action_mask(state)[action] for state, action in zip(states, actions, strict=True))


def test_predict_override_is_masked():
    class CustomPredictDQN(DuelingDoubleDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)

    assert make_small_model(Strict(), CustomPredictDQN).learn(60).num_timesteps == 60


class NoLegalActionEnv(Strict):
    def action_masks(self):
        return super().action_masks() & (self.steps < 3)


def test_non_terminal_state_requires_legal_action():
    with pytest.raises(ValueError, match="env 0 allows no action"):
        make_small_model(NoLegalActionEnv()).learn(10)


@pytest.mark.parametrize("time_limit", [False, True])
def test_final_state_requires_no_legal_action(time_limit):
    model = make_small_model(NoLegalActionEnv(3, time_limit), n_steps=3).learn(48)
    assert model.replay_buffer.sample(20).dones.all() and np.isfinite(model.logger.name_to_value["train/loss"])


def test_learn_rejects_buffer_without_mask_support():
    with pytest.raises(ValueError, match=r"masks.*ReplayBuffer"):
        make_small_model(Strict(), replay_buffer_class=ReplayBuffer).learn(10)


def test_advantage_learning_uses_best_legal_action():
    zeros = th.zeros(1, 3)
    masks = th.tensor([[False, True, True]])
    values = td.gather_branch_values(th.tensor([[9.0, 1.0, 3.0]]), zeros, zeros, th.tensor([1]), masks, None, th.tensor(0.0))
    objective = td.compute_objective(values, th.ones(1), th.zeros(1), th.ones(1), th.tensor(0.0), 0.5, 0)
    assert objective.td_errors.item() == 1
    batch, _ = make_small_model(Strict(), advantage_learning=0.9).learn(48).replay_buffer.sample_batch(100)
    np.testing.assert_array_equal(batch.masks, legal_in(batch.observations[:, 0]))  # at an episode's start too


def test_use_masking_false_ignores_masks():
    with pytest.raises(AssertionError, match="an illegal action"):
        make_small_model(Strict(), use_masking=False, replay_buffer_class=ReplayBuffer).learn(50)


def test_predict_warns_if_info_masks_are_missing():
    with pytest.warns(UserWarning, match="may be illegal"):
        make_small_model(InfoMaskEnv()).learn(4).predict(np.zeros(1))


def test_env_without_masks_is_not_patched():
    model = make_small_model().learn(20)
    assert model.replay_buffer.sample(1).next_masks is None and "step" not in vars(model.env.envs[0])


class AdditiveMaskEnv(Strict):
    """From the step ``start`` on, legal actions are marked by 0 and the others by ``illegal``."""

    def __init__(self, illegal=-np.inf, start=0):
        super().__init__()
        self.illegal = illegal
        self.start = start

    def action_masks(self):
        flags = super().action_masks()
        return flags if self.steps < self.start else np.where(flags, 0, self.illegal)


@pytest.mark.parametrize("illegal", [-np.inf, -1e9, np.finfo(np.float32).min, -1000, np.inf, np.nan])
def test_additive_mask_is_rejected_on_every_path(illegal):
    message = r"`action_masks` contains .* additive"
    for start in (0, 2, 5):  # after a reset, after a step, and only at the time limit
        for env in (DummyVecEnv, SyncVectorEnv):
            with pytest.raises(ValueError, match=message):
                make_small_model(env([partial(AdditiveMaskEnv, illegal, start)])).learn(10)
    with pytest.raises(ValueError, match=message):
        make_small_model(Strict()).predict(np.zeros(1), action_masks=[0, illegal, illegal, 0])
    with pytest.raises(ValueError, match=message):
        make_small_model(Strict()).predict(VecMaskedObservations(DummyVecEnv([partial(AdditiveMaskEnv, illegal)])).reset())


def test_all_zero_additive_mask_is_rejected():
    with pytest.raises(ValueError, match=r"allows no action.*additive"):
        make_small_model(AdditiveMaskEnv(illegal=0.0)).learn(10)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.float32])
def test_masks_accept_numeric_dtypes(dtype):
    assert make_small_model(Strict()).predict(np.zeros(1), action_masks=np.array([0, 0, 1, 0], dtype))[0] == 2


# Masks in the observation and in the info


class InfoMaskEnv(Counter):
    action_space = spaces.Discrete(4)

    def __init__(self):
        super().__init__(5, time_limit=True)

    def get_mask(self):
        return legal_in(Counter.observe(self)[0]).astype(np.int8)

    def get_info(self):
        return dict(action_mask=self.get_mask())

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.get_info()

    def step(self, action):
        assert self.get_mask()[action], "an illegal action"
        return *super().step(action)[:4], self.get_info()


class ObservationMaskEnv(InfoMaskEnv):
    observation_space = spaces.Dict(observation=Counter.observation_space, action_mask=spaces.Box(0, 1, (4,), np.int8))

    def observe(self):
        return dict(observation=super().observe(), action_mask=self.get_mask())

    def get_info(self):
        return {}


VEC_ENV_FACTORIES = [DummyVecEnv, *(partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode)]


@pytest.mark.parametrize("env_class", [InfoMaskEnv, ObservationMaskEnv])
@pytest.mark.parametrize("make_env", VEC_ENV_FACTORIES)
def test_info_and_observation_masks_apply_to_actions_and_targets(env_class, make_env):
    model = make_small_model(make_env([env_class] * 2), policy=get_policy_name(env_class.observation_space), n_steps=2)
    batch, _ = model.learn(72).learn(40, reset_num_timesteps=False).learn(16).replay_buffer.sample_batch(500)
    for observations, masks in ((batch.observations, batch.masks), (batch.next_observations, batch.next_masks)):
        states = (observations["observation"] if env_class is ObservationMaskEnv else observations)[:, 0]
        np.testing.assert_array_equal(masks, legal_in(states))
    assert (states % 100 == 5).any()  # at the time limit


def test_info_masks_may_start_after_reset():
    class DelayedMaskEnv(InfoMaskEnv):
        def get_mask(self):
            return super().get_mask() | (self.steps == 0)

        def get_info(self):
            return super().get_info() if self.steps else {}

    assert make_small_model(DelayedMaskEnv()).learn(60).used_masks


def test_stochastic_predict_reads_observation_mask():
    model = make_small_model(ObservationMaskEnv()).learn(20)
    batch = dict(observation=np.zeros((4, 1), np.float32), action_mask=np.eye(4, dtype=np.int8))
    assert model.predict(batch)[0].tolist() == [0, 1, 2, 3]


def test_use_masking_false_ignores_observation_mask(tmp_path):
    model = make_small_model(ObservationMaskEnv(), use_masking=False)
    model.save(tmp_path / "model")
    batch = dict(observation=np.zeros((4, 1), np.float32), action_mask=np.eye(4, dtype=np.int8))
    actions, _ = DuelingDoubleDQN.load(tmp_path / "model").predict(batch, deterministic=True)
    assert actions.tolist() == model.q_values(batch).argmax(1).tolist()
    assert DuelingDoubleDQN.load(tmp_path / "model", use_masking=True).predict(batch)[0].tolist() == [0, 1, 2, 3]


def test_learn_rejects_normalized_mask():
    with pytest.raises(ValueError, match="norm_obs_keys"):
        make_small_model(VecNormalize(DummyVecEnv([ObservationMaskEnv]))).learn(1)


def test_wrapper_attaches_info_mask():
    model = make_small_model(InfoMaskEnv()).learn(20)
    assert (
        evaluate_policy(model, VecMaskedObservations(make_vec_env(InfoMaskEnv, 2)), 6, return_episode_rewards=True)[1]
        == [5] * 6
    )


@pytest.mark.parametrize("accelerate", [True, False])
def test_unmasked_q_values_prefer_legal_actions(accelerate):
    """Every reward is negative, so an untrained value would be the highest."""

    class NegativeRewardEnv(InfoMaskEnv):
        def reset(self, **kwargs):
            self.episode = 0
            self.rewards = lambda *_: -1.0
            return super().reset(**kwargs)

    model = DuelingDoubleDQN("MlpPolicy", NegativeRewardEnv(), gamma=0.8, seed=0, accelerate=accelerate).learn(3000)
    states = np.arange(100, 105)
    assert legal_in(states)[range(5), model.q_values(np.float32(states[:, None])).argmax(1)].all()


def test_loaded_model_resets_env_to_get_info_mask(tmp_path):
    model = make_small_model(InfoMaskEnv()).learn(22)
    model.save(tmp_path / "model")
    loaded = DuelingDoubleDQN.load(tmp_path / "model", model.env, force_reset=False).learn(4, reset_num_timesteps=False)
    assert loaded.replay_buffer.columns["masks"][:4].sum() == 8


def test_wrapper_does_not_validate_ignored_masks():
    env = Counter()
    env.action_masks = lambda: [1, 1, 1]
    model = make_small_model(VecMaskedObservations(make_vec_env(lambda: env)), use_masking=False).learn(8)
    assert evaluate_policy(model, model.env, 1, return_episode_rewards=True)[1] == [10]


class UnenforcedMaskWrapper(gym.Wrapper):
    """Its info forbids an action, which it still accepts."""

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], dict(action_mask=[1, 1, 0])

    def step(self, action):
        return *self.env.step(action)[:4], dict(action_mask=[1, 1, 0])


def test_format_2_checkpoint_resumes_without_info_masks(tmp_path):
    directory = shutil.copytree(FIXTURES / "v2/checkpoints", tmp_path / "run")
    model = DuelingDoubleDQN("MlpPolicy", UnenforcedMaskWrapper(RandomEnv(spaces.MultiDiscrete([5]))), seed=0)
    model.learn(80, ResumableCheckpointCallback(100, directory, resume=True))
    assert not model.use_masking and not model.used_masks and 2 in model.env.get_attr("actions")[0]


def test_changing_use_masking_during_learn_warns():
    def disable_masking(variables, _):
        variables["self"].use_masking = False
        return True

    with pytest.warns(UserWarning, match="from the next learn"):
        model = make_small_model(UnenforcedMaskWrapper(RandomEnv()), exploration_final_eps=1).learn(40, disable_masking)
    assert 2 not in model.replay_buffer.actions[:40] and 2 in model.learn(40).replay_buffer.actions[40:80]


# The model, its policy, their copies and the ONNX file select the same action


def list_predictors(model, directory):
    """Return the model, its policy, and their copies."""
    model.save(directory / "model")
    model.policy.save(directory / "policy")
    loaded_policy = type(model.policy).load(directory / "policy", "cpu")
    return [model, DuelingDoubleDQN.load(directory / "model"), model.policy, copy.deepcopy(model.policy), loaded_policy]


def run_onnx(model, batch):
    file = io.BytesIO()
    export_onnx(model, file)
    session = pytest.importorskip("onnxruntime").InferenceSession(file.getvalue())
    return session.run(["action"], {f"observation.{key}": part for key, part in batch.items()})[0]


@pytest.mark.parametrize("use_masking", [True, False])
def test_every_predictor_selects_the_same_action(use_masking, tmp_path):
    model = make_small_model(ObservationMaskEnv()).learn(20)
    model.use_masking = use_masking
    batch = dict(observation=np.zeros((4, 1), np.float32), action_mask=np.eye(4, dtype=np.int8))
    expected = [0, 1, 2, 3] if use_masking else model.q_values(batch).argmax(1).tolist()
    for predictor in list_predictors(model, tmp_path):
        assert predictor.predict(batch, deterministic=True)[0].tolist() == expected
    assert model.policy(model.policy.obs_to_tensor(batch)[0]).tolist() == expected
    assert run_onnx(model, batch).tolist() == expected


def test_predict_requires_method_masks(tmp_path):
    model = make_small_model(Strict()).learn(4)
    for predictor in list_predictors(model, tmp_path):
        with pytest.raises(ValueError, match=r"action_masks\(\).*VecMaskedObservations"):
            predictor.predict(np.zeros(1))
        assert predictor.predict(np.zeros(1), action_masks=[0, 0, 1, 0])[0] == 2
    model.use_masking = False
    assert model.predict(np.zeros(1), deterministic=True)[0] == model.q_values(np.zeros(1)).argmax()


def test_policy_override_has_precedence_unless_masked():
    class ConstantPolicy(DuelingDoubleDQN.policy_aliases["MlpPolicy"]):
        def _predict(self, obs, deterministic=True):
            return th.full((len(obs),), 3)

    model = make_small_model(Strict(), policy=ConstantPolicy).learn(40)
    for predictor in (model, model.policy):
        actions, _ = predictor.predict(np.zeros((2, 1)), deterministic=True, action_masks=[[1, 1, 1, 1], [0, 1, 0, 0]])
        assert actions.tolist() == [3, 1]


def test_predict_rejects_empty_observation_mask():
    model = make_small_model(ObservationMaskEnv())
    batch = dict(observation=np.zeros((2, 1), np.float32), action_mask=np.int8([[0, 0, 1, 0], [0, 0, 0, 0]]))
    for predictor in (model, model.policy):
        with pytest.raises(ValueError, match=r"env 1 allows no action.*episode_start"):
            predictor.predict(batch, episode_start=np.array([True, False]))
        assert predictor.predict(batch, episode_start=np.array([False, True]))[0][0] == 2


def test_evaluation_accepts_terminal_observation_with_empty_mask():
    class EmptyFinalMaskEnv(ObservationMaskEnv):
        def get_mask(self):
            return super().get_mask() * (self.steps < 5)

    env = GymnasiumVecEnv(SyncVectorEnv([EmptyFinalMaskEnv] * 2))
    assert evaluate_policy(make_small_model(env), env, 5, return_episode_rewards=True)[1] == [5] * 5


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's file may be finalized during this one
@pytest.mark.parametrize("env_class", [Strict, InfoMaskEnv])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("wrapped", ["neither", "evaluation", "training", "both"])
def test_sb3_eval_callback_applies_masks(env_class, normalize, wrapped):
    def make_env(role):
        env = make_vec_env(env_class, 2)
        env = VecNormalize(env) if normalize else env
        return VecMaskedObservations(env) if wrapped in (role, "both") else env

    eval_env = make_env("evaluation")
    callback = EvalCallback(eval_env, eval_freq=8, n_eval_episodes=4, verbose=0)
    model = make_small_model(make_env("training")).learn(16, [callback]).learn(16, callback)
    assert np.isfinite(callback.last_mean_reward) and callback.eval_env is eval_env  # the envs assert legality
    if normalize:
        assert eval_env.obs_rms.count > model.get_vec_normalize_env().obs_rms.count > 32
        pickle.dumps(model.get_vec_normalize_env())


class RenamedMaskWrapper(gym.ObservationWrapper):
    def __init__(self, key):
        super().__init__(ObservationMaskEnv())
        self.key = key
        self.observation_space = spaces.Dict(self.observation(self.env.observation_space))

    def observation(self, observation):
        return {"observation": observation["observation"], self.key: observation["action_mask"]}


class RenamedInfoMaskEnv(InfoMaskEnv):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def get_info(self):
        return {self.key: self.get_mask()}


@pytest.mark.parametrize(
    ("make_env", "source"),
    [
        (partial(RenamedMaskWrapper, "action_masks"), "observation['action_masks']"),
        (partial(RenamedInfoMaskEnv, "action_masks"), "info['action_masks']"),
        (Strict, "action_masks()"),
        (Counter, "none found at reset"),
    ],
)
def test_verbose_names_the_mask_source(make_env, source, capsys):
    model = make_small_model(make_env(), verbose=1).learn(40)
    assert f"Action masks: {source}\n" in capsys.readouterr().out
    assert model.used_masks == (make_env is not Counter)


def make_nested_mask_env():
    env = ObservationMaskEnv()
    space = spaces.Dict(agent=env.observation_space)
    return FlattenObservation(gym.wrappers.TransformObservation(env, lambda observation: dict(agent=observation), space))


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, SyncVectorEnv])
@pytest.mark.parametrize(
    ("make_env", "path"),
    [
        (partial(RenamedMaskWrapper, "mask"), r"observation\['mask'\]"),
        (partial(RenamedInfoMaskEnv, "mask"), r"info\['mask'\]"),
        (make_nested_mask_env, r"observation\['agent'\]\['action_mask'\]"),
    ],
)
def test_learn_rejects_unreadable_mask(vec_env_class, make_env, path):
    model = make_small_model(vec_env_class([make_env]), policy=get_policy_name(make_env().observation_space))
    for _ in range(2):
        with pytest.raises(ValueError, match=path + ".*top-level key 'action_mask'"):
            model.learn(4)


def test_mask_key_of_another_size_is_a_feature():
    assert not make_small_model(RandomEnv(spaces.Dict(mask=spaces.MultiBinary(5)))).learn(4).used_masks


@pytest.mark.parametrize(
    "make_env",
    [lambda: VecFrameStack(DummyVecEnv([ObservationMaskEnv] * 2), 3), lambda: FrameStackObservation(ObservationMaskEnv(), 3)],
)
def test_frame_stack_uses_latest_mask(make_env):
    model = make_small_model(make_env(), n_steps=1).learn(60)
    sample, _ = model.replay_buffer.sample_batch(200)
    states = sample.next_observations["observation"].reshape(200, -1)[:, -1]
    assert (states % 100 == 5).any()  # at the time limit
    np.testing.assert_array_equal(sample.next_masks, legal_in(states))

    space = model.observation_space
    masks = np.concatenate([1 - np.eye(4), 1 - np.eye(4), np.eye(4)], 1).astype(np.int8)
    batch = dict(
        observation=np.zeros((4, *space["observation"].shape), np.float32),
        action_mask=masks.reshape(4, *space["action_mask"].shape),
    )
    for actions in (model.predict(batch)[0], model.policy.predict(batch)[0], run_onnx(model, batch)):
        assert actions.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("shape", "n_stack"), [((8,), 1), ((2, 2), 2)])
def test_learn_rejects_unverified_mask_stack(shape, n_stack):
    space = spaces.Dict(action_mask=spaces.Box(1, 1, shape, np.int8))
    env = VecFrameStack(DummyVecEnv([lambda: RandomEnv(space, spaces.Discrete(4))]), n_stack)
    with pytest.raises(ValueError, match="give the mask one axis"):
        make_small_model(env).learn(4)


def test_info_mask_array_may_be_reused_in_a_worker():
    class ReusedMaskEnv(InfoMaskEnv):
        mask = np.zeros(4, np.int8)

        def get_info(self):
            self.mask[:] = self.get_mask()
            return dict(action_mask=self.mask)

    env = SubprocVecEnv([ReusedMaskEnv])
    model = make_small_model(env, n_steps=1).learn(60)
    env.close()
    batch, _ = model.replay_buffer.sample_batch(300)
    states = batch.next_observations[:, 0]
    assert (states % 100 == 5).any()  # at the time limit
    np.testing.assert_array_equal(batch.next_masks, legal_in(states))
