learner: SafetySAC1P
env: safety_sb3/HopperLimits-v0
env_kwargs:
  max_episode_steps: 400
n_envs: 32
steps: 1_200_000
hyperparameters:
  # Strong noise, so that training also sees the crouches and runs that a calm controller only drifts into.
  action_noise: {NormalActionNoise: {mean: [0, 0, 0], sigma: [0.6, 0.6, 0.6]}}
  n_steps: 2
  learning_rate: {LateDecay: {rate: 0.002}}
  gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.99, anneal_frac: 0.5}}
evaluation:
  episodes: 16
  every: 400_000
  env_kwargs:
    max_episode_steps: null
