learner: ReachAvoidPPO1P
env: safety_sb3/Bicycle5D-v0
# Training starts are harder than the env's own, so that the value also learns what cannot be done.
env_kwargs:
  clearance: 0.2
  start_speed: 1
  max_episode_steps: 100
n_envs: 512
steps: 8_000_000
hyperparameters:
  learning_rate: {LateDecay: {rate: 0.005}}
  gamma_anneal: {GeometricGammaAnneal: {init: 0.97, end: 0.995, anneal_frac: 0.3}}
evaluation:
  episodes: 1000
  env_kwargs: {clearance: null, start_speed: null, max_episode_steps: null}
