# The zoo's tasks without velocities: see docs/history.md. Use it with --conf hyperparams/history.yml

default: &default
  policy: 'MlpPolicy'
  n_timesteps: !!float 1e5
  history_length: 8

PendulumNoVel-v1:
  <<: *default
  env_wrapper:
    - gymnasium.wrappers.DiscretizeAction:
        bins: 5
        multidiscrete: True
