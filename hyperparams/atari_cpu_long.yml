# Three convolutions on full frames, for runs of more than ten minutes without a GPU. Give the steps with -n.
# Use it with --conf sb3_dueling.zoo.atari_cpu_long --eval-freq -1: the zoo's evaluation would take longer than the training.
atari:
  vec_env_wrapper:
    - sb3_dueling.envs.atari.make_native:
        n_threads: 1  # the emulators keep up on one core, while the network trains on the rest
  n_envs: 16
  policy: 'CnnPolicy'
  n_timesteps: !!float 2.4e6
  buffer_size: 500000
  learning_starts: 2000
  learning_rate: lin_3e-4
  batch_size: 64
  train_freq: 1
  gradient_steps: 1
  gamma: 0.99
  n_steps: 3
  cut_traces: False
  tau: 0.008
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
  policy_kwargs: "dict(
    features_extractor_kwargs=dict(filters=(16, 32, 64), halved_from=8),
    net_arch=[256, 128],
    stream_arch=[64],
    gap_gain=5,
    )"
