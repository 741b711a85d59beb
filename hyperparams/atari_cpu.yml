# A small network on small frames, for a machine without a GPU. It is one recipe for all games: give the steps with -n.
# Use it with --conf sb3_dueling.zoo.atari_cpu --eval-freq -1: the zoo's evaluation would take longer than the training.
atari:
  vec_env_wrapper:
    - sb3_dueling.envs.atari.make_native:
        screen_size: 42
        n_threads: 1  # the emulators keep up on one core, while the network trains on the rest
  n_envs: 16
  policy: 'CnnPolicy'
  n_timesteps: !!float 5e5
  buffer_size: 200000
  learning_starts: 2000
  learning_rate: lin_1e-3
  batch_size: 64
  train_freq: 1
  gradient_steps: 1
  gamma: 0.985
  n_steps: 5
  cut_traces: False
  tau: 0.03
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  policy_kwargs: "dict(net_arch=[128, 128], stream_arch=[64], gap_gain=5)"
