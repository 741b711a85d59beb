# A residual network with a quantile head, for a GPU. It is one recipe for all games: give the steps with -n, and the
# learning rate and epsilon decay over them. It gets no signal for a lost life and no forced FIRE.
# Use it with --conf sb3_dueling.zoo.atari_fast --eval-freq -1: the zoo's evaluation plays on one env, and blocks all 64.
atari:
  vec_env_wrapper:
    - sb3_dueling.envs.atari.make_native:
        terminal_on_life_loss: False
        fire_on_reset: False
  n_envs: 64
  policy: 'ImpalaCnnPolicy'
  n_timesteps: !!float 5e6
  buffer_size: 1000000
  learning_starts: 20000
  learning_rate: lin_3e-4
  batch_size: 256
  train_freq: 1
  gradient_steps: 1
  gamma: 0.995
  n_steps: 3
  cut_traces: False
  tau: 0.02
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  bfloat16: True
  policy_kwargs: "dict(
    features_extractor_kwargs=dict(filters=(64, 128, 128), patch_size=2, group_norm=False),
    net_arch=[],
    stream_arch=[512],
    n_quantiles=32,
    gap_gain=5,
    optimizer_kwargs=dict(eps=2e-5),
    )"
