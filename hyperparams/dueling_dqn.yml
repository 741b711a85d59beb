# A setting that a block leaves out takes its default: see docs/settings.md.

default:
  n_timesteps: !!float 1.5e5
  policy: 'MlpPolicy'

# The dueling paper's agent: double target, prioritized replay, one-step returns and hard target updates.
# It departs from the paper in using Adam and proportional priorities. atari_fast.yml is the fast recipe.
atari:
  env_wrapper:
    - sb3_dueling.envs.atari.wrap_game
  frame_stack: 4
  policy: 'NatureCnnPolicy'
  n_timesteps: !!float 5e7
  buffer_size: 1000000
  learning_starts: 50000
  learning_rate: !!float 6.25e-5
  batch_size: 32
  train_freq: 4
  n_steps: 1
  target_update_interval: 30000
  prioritized_replay_alpha: 0.6
  loss: 'huber'
  prioritized_replay_beta0: 0.4
  prioritized_replay_eps: !!float 1e-6
  exploration_fraction: 0.02
  exploration_final_eps: 0.01
  policy_kwargs: "dict(optimizer_kwargs=dict(eps=1.5e-4))"

# One recipe for all five games. Add --gym-packages sb3_dueling.envs.minatar
minatar:
  policy: 'GridPolicy'
  n_timesteps: !!float 1e6
  n_envs: 8
  buffer_size: 300000
  learning_starts: 5000
  learning_rate: lin_5e-4
  train_freq: 1
  gradient_steps: 1
  n_steps: 3
  cut_traces: False
  tau: 0.03
  exploration_fraction: 0.3
  exploration_final_eps: 0.01
  exploration_round_robin: False

CartPole-v1:
  policy: 'MlpPolicy'
  n_timesteps: !!float 2.5e4
  n_envs: 8
  train_freq: 4
  gradient_steps: 12
  policy_kwargs: "dict(net_arch=[64, 64])"

MountainCar-v0:
  policy: 'MlpPolicy'
  n_timesteps: !!float 6e4
  n_envs: 8
  train_freq: 2
  gradient_steps: 8
  exploration_fraction: 0.3
  exploration_max_hold: 60
  prioritized_replay_alpha: 0.2
  policy_kwargs: "dict(net_arch=[64, 64])"

Acrobot-v1:
  policy: 'MlpPolicy'
  n_timesteps: !!float 8e4
  n_envs: 8
  train_freq: 4
  gradient_steps: 12
  gamma: 0.995

LunarLander-v3:
  policy: 'MlpPolicy'
  n_timesteps: !!float 1.2e5
  n_envs: 8
  train_freq: 4
  gradient_steps: 8
  policy_kwargs: "dict(net_arch=[96, 96])"

# Self-play, evaluated against a random player: see docs/self-play.md.
PettingZoo/TicTacToe-v3: &game
  policy: 'MultiInputPolicy'
  n_timesteps: !!float 1.5e5

PettingZoo/ConnectFour-v3:
  <<: *game
  n_timesteps: !!float 1.2e6
