from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper, MaxAndSkipEnv, WarpFrame
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results

pytest.importorskip("ale_py")

from sb3_dueling.envs.atari import AtariVecEnv, make_native

BREAKOUT = "BreakoutNoFrameskip-v4"
SPACE_INVADERS = "SpaceInvadersNoFrameskip-v4"
PONG = "PongNoFrameskip-v4"
FIRE = 1


class ConstantPolicy:
    def __init__(self, action):
        self.action = action

    def predict(self, observations, **kwargs):
        return np.full(len(observations), self.action), None


def generate_sb3_wrapper_steps(env_id, actions):
    """Yield what one env should return at each step, from SB3's frame wrappers and a list of frames."""
    game = WarpFrame(MaxAndSkipEnv(gym.make(env_id)))

    def stack_frames(frames):
        return np.stack(([np.zeros_like(frames[0])] * 3 + frames)[-4:])[..., 0]

    frame, ale_info = game.reset(seed=0)
    frames = [frame]
    score = 0
    for action in actions:
        lives = ale_info["lives"]
        frame, reward, game_over, _, ale_info = game.step(FIRE if len(frames) == 1 else action)
        frames.append(frame)
        score += reward
        terminal_observation = stack_frames(frames)
        record = None
        done = game_over or ale_info["lives"] < lives
        if game_over:
            record = (score, ale_info["episode_frame_number"])
            score = 0
            frame, ale_info = game.reset()
        if done:
            frames = [frame]
        yield stack_frames(frames), reward, done, terminal_observation, record


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_breakout_matches_sb3s_frames_through_lost_lives_and_new_games(render_mode):
    actions = np.random.default_rng(0).integers(4, size=(260, 2))
    env = AtariVecEnv(BREAKOUT, 2, seed=0, noop_max=0, clip_reward=False, env_kwargs=dict(render_mode=render_mode))
    env.reset()
    passed_actions = actions.copy()
    # Compared only afterwards, so an array that a later step overwrites fails too
    steps = [env.step(action) for action in passed_actions]
    np.testing.assert_array_equal(passed_actions, actions)

    for rank in range(2):
        expected_steps = generate_sb3_wrapper_steps(BREAKOUT, actions[:, rank])
        for (observations, rewards, dones, infos), expected in zip(steps, expected_steps, strict=True):
            stack, reward, done, terminal_observation, record = expected
            info = infos[rank]
            assert np.array_equal(observations[rank], stack)
            assert (rewards[rank], dones[rank], info["TimeLimit.truncated"]) == (reward, done, False)
            assert ("terminal_observation" in info, "episode" in info) == (done, record is not None)
            if done:
                assert np.array_equal(info["terminal_observation"], terminal_observation)
            if record:
                assert (info["episode"]["r"], info["episode"]["l"]) == record
        assert any("episode" in infos[rank] for *_, infos in steps)


def test_native_pong_equals_rendered_pong_and_approximates_sb3():
    actions = np.random.default_rng(0).integers(6, size=(80, 1))
    native = AtariVecEnv(PONG, seed=0, noop_max=0)
    rendered = AtariVecEnv(PONG, seed=0, noop_max=0, env_kwargs=dict(render_mode="rgb_array"))
    assert np.array_equal(native.reset(), rendered.reset())
    stacks = np.concatenate([native.step(action)[0] for action in actions])
    assert np.array_equal(stacks, np.concatenate([rendered.step(action)[0] for action in actions]))
    assert rendered.render().shape == (210, 160, 3)

    sb3_stacks = np.stack([step[0] for step in generate_sb3_wrapper_steps(PONG, actions[:, 0])])
    assert 0 < (stacks != sb3_stacks).mean() < 0.005


def test_rewards_are_clipped_and_scores_cover_full_games(tmp_path):
    env = AtariVecEnv(SPACE_INVADERS, seed=0, noop_max=0, monitor_dir=tmp_path)
    steps = []
    scores, lengths = evaluate_policy(
        ConstantPolicy(FIRE),
        env,
        n_eval_episodes=1,
        return_episode_rewards=True,
        callback=lambda step, _: steps.append((step["reward"], step["done"])),
    )
    env.close()
    game = gym.make(SPACE_INVADERS, obs_type="ram", frameskip=1)
    game.reset(seed=0)
    raw_rewards = []
    game_over = False
    while not game_over:
        _, reward, game_over, _, _ = game.step(FIRE)
        raw_rewards.append(reward)

    assert (scores, lengths) == ([sum(raw_rewards)], [len(raw_rewards)])
    assert load_results(tmp_path)[["r", "l"]].values.tolist() == [[*scores, *lengths]]
    rewards, dones = zip(*steps, strict=True)
    assert sum(dones) == 3
    assert sum(rewards) == np.count_nonzero(raw_rewards) < scores[0]
    assert rewards[0].dtype == np.float32


@pytest.mark.parametrize(("terminal_on_life_loss", "n_dones", "n_games"), [(True, 5, 1), (False, 0, 0)])
def test_fire_serves_the_ball_at_the_start_of_each_episode(terminal_on_life_loss, n_dones, n_games):
    # An unreturned serve takes 25 steps
    env = AtariVecEnv(BREAKOUT, seed=0, terminal_on_life_loss=terminal_on_life_loss)
    env.reset()
    infos = [env.step([0])[3][0] for _ in range(130)]
    assert infos[30]["lives"] == 4
    assert sum("terminal_observation" in info for info in infos) == n_dones
    assert sum("episode" in info for info in infos) == n_games


STANDARD_PROTOCOL = dict(terminal_on_life_loss=False, fire_on_reset=False, noop_max=0)


@pytest.mark.parametrize("source", ["python", "zoo"])
def test_standard_protocol_forces_no_action_and_ignores_life_loss(source):
    if source == "python":
        env = AtariVecEnv("ALE/Breakout-v5", seed=0, **STANDARD_PROTOCOL)
    else:
        zoo_utils = pytest.importorskip("rl_zoo3.utils")
        config = dict(vec_env_wrapper=[{"sb3_dueling.envs.atari.make_native": STANDARD_PROTOCOL}])
        env = zoo_utils.get_wrapper_class(config, "vec_env_wrapper")(make_vec_env("ALE/Breakout-v5", seed=0))
    env.reset()
    # Without FIRE, Breakout never serves the ball
    assert {env.step([0])[3][0]["lives"] for _ in range(60)} == {5}
    steps = [env.step([FIRE]) for _ in range(60)]
    assert steps[-1][3][0]["lives"] < 5
    assert not any(dones[0] for _, _, dones, _ in steps)


def test_time_limit_truncates_with_terminal_observation():
    env = AtariVecEnv("ALE/Pong-v5", noop_max=0, n_stack=3, screen_size=42, env_kwargs=dict(max_num_frames_per_episode=40))
    env.reset()
    env.step([0])
    first = env.reset()  # mid-game: the frame count restarts
    steps = [env.step([0]) for _ in range(10)]
    assert [dones[0] for _, _, dones, _ in steps] == [False] * 9 + [True]
    observations, _, _, (info,) = steps[-1]
    assert info["TimeLimit.truncated"] is True
    assert info["episode"]["l"] == 40
    assert np.array_equal(info["terminal_observation"][:-1], steps[-2][0][0, 1:])
    assert first.shape == observations.shape == (1, 3, 42, 42)
    assert observations[0, -1].any() and not observations[0, :-1].any()


def test_any_uint32_seed_is_reproducible():
    env = AtariVecEnv(BREAKOUT, 2, seed=np.uint32(2**32 - 1), env_kwargs=dict(repeat_action_probability=0.5))

    def collect_observations():
        env.reset()
        return np.stack([env.step(np.full(2, 2 + step % 2))[0] for step in range(12)])

    first = collect_observations()
    assert not np.array_equal(first[:, 0], first[:, 1])
    env.seed(2**32 - 1)
    assert np.array_equal(collect_observations(), first)
    env.seed(2**31 - 1)
    assert not np.array_equal(collect_observations(), first)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("CartPole-v1", {}, "not one of ale-py's"),
        ("Pong-v4", {}, r"frameskip=\(2, 5\)"),
        ("ALE/Pong-v5", dict(frame_skip=2), "frameskip=4"),
        (PONG, dict(n_envs=0), "n_envs"),
        (PONG, dict(noop_max=-1), "noop_max"),
        (PONG, dict(env_kwargs=dict(difficulty=1)), "difficulty"),
        (PONG, dict(env_kwargs=dict(repeat_action_probability=25)), "repeat_action_probability"),
        (PONG, dict(env_kwargs=dict(max_num_frames_per_episode=1e5)), "max_num_frames_per_episode"),
    ],
)
def test_invalid_settings_are_rejected(env_id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        AtariVecEnv(env_id, **kwargs)


def test_counts_accept_numpy_integers():
    env = AtariVecEnv(BREAKOUT, np.int64(1), n_stack=np.int32(2), env_kwargs=dict(max_num_frames_per_episode=np.int64(40)))
    assert env.reset().shape == (1, 2, 84, 84)


def test_invalid_calls_raise_before_the_emulator_runs():
    env = AtariVecEnv(BREAKOUT)
    with pytest.raises(RuntimeError, match="before reset"):
        env.step([0])
    env.reset()
    for actions in ([4], [-1], [0.5], [0, 0]):
        with pytest.raises(ValueError, match="integer actions from 0 to 3"):
            env.step(actions)
    env.set_options({"level": 2})
    with pytest.raises(ValueError, match="no reset options"):
        env.reset()
    env.close()
    with pytest.raises(RuntimeError, match="after close"):
        env.step([0])


@pytest.mark.parametrize("completes_call", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("name", ["send", "recv"])
def test_reset_recovers_from_ctrl_c_in_a_step(name, completes_call):
    env = AtariVecEnv(BREAKOUT, 2, seed=0)
    expected = [env.reset(), env.step([1, 1])[0]]
    games = env._vector_env

    def raise_interrupt(*args):
        if completes_call:
            getattr(type(games), name)(games, *args)
        raise KeyboardInterrupt

    setattr(games, name, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        env.step([1, 1])
    with pytest.raises(RuntimeError, match="no step to wait for"):
        env.step_wait()
    with pytest.raises(RuntimeError, match="interrupted"):
        env.step([1, 1])
    delattr(games, name)
    games = None  # so that the reset frees them
    env.seed(0)
    assert np.array_equal([env.reset(), env.step([1, 1])[0]], expected)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(wrapper_class=AtariWrapper), "remove `env_wrapper`"),
        (dict(monitor_kwargs=dict(info_keywords=("lives",))), "remove `monitor_kwargs`"),
        (dict(env_kwargs=dict(max_episode_steps=10)), "only time limit"),
    ],
)
def test_make_native_rejects_unsupported_wrappers_and_options(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_native(make_vec_env(PONG, **kwargs))


ZOO_YAML = """
atari:
  vec_env_wrapper:
    - sb3_dueling.envs.atari.make_native:
        screen_size: 36
        env_kwargs: {max_num_frames_per_episode: 80}
  n_envs: 2
  policy: CnnPolicy
  n_timesteps: 40
  buffer_size: 50
"""


def test_zoo_trains_evaluates_and_enjoys_on_the_native_env(tmp_path):
    pytest.importorskip("rl_zoo3")
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.utils import create_test_env, get_saved_hyperparams

    config = tmp_path / "native.yml"
    config.write_text(ZOO_YAML)
    options = dict(config=str(config), eval_freq=40, n_eval_episodes=1, seed=2**32 - 2, log_interval=-1)
    manager = ExperimentManager(Namespace(), "dqn", BREAKOUT, str(tmp_path), **options)
    model, _ = manager.setup_experiment()
    manager.learn(model)
    manager.save_trained_model(model)

    evaluation = manager.callbacks[-1]
    assert type(model.env) is type(evaluation.eval_env) is AtariVecEnv
    assert len(evaluation.evaluations_length) == 1
    logged_lengths = load_results(manager.save_path)["l"].tolist()
    assert len(logged_lengths) == 2
    assert logged_lengths == [record["l"] for record in model.ep_info_buffer]

    hyperparams, stats_path = get_saved_hyperparams(manager.params_path)
    env = create_test_env(BREAKOUT, stats_path=stats_path, should_render=False, hyperparams=hyperparams)
    assert type(env) is AtariVecEnv
    assert DQN.load(f"{manager.params_path}.zip", env).observation_space.shape == (4, 36, 36)


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "Pong-v4", PONG])
def test_default_recipe_skips_four_frames_per_step(env_id, tmp_path):
    pytest.importorskip("rl_zoo3")
    from rl_zoo3.utils import create_test_env

    from sb3_dueling.zoo.manager import DuelingExperimentManager

    manager = DuelingExperimentManager(Namespace(), "dueling_dqn", env_id, str(tmp_path))
    hyperparams, saved = manager.read_hyperparameters()
    manager.env_wrapper = manager._preprocess_hyperparams(hyperparams)[1]
    # The second is how record_video makes its env, without the env_kwargs of the recipe.
    for env in (manager.create_envs(1, eval_env=True), create_test_env(env_id, should_render=False, hyperparams=saved)):
        env.reset()
        frames = [env.step([0])[3][0]["episode_frame_number"] for _ in range(4)]
        assert np.diff(frames).tolist() == [4, 4, 4]


def test_documented_atari_fast_commands_disable_evaluation():
    root = Path(__file__).parents[2]
    files = [root / "README.md", root / "Makefile", *root.glob("docs/*.md"), *root.glob("hyperparams/*.yml")]
    commands = [
        line for file in files for line in file.read_text().splitlines() if "--conf sb3_dueling.zoo.atari_fast" in line
    ]
    assert commands and [line for line in commands if "--eval-freq -1" not in line] == []
