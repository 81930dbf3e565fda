# Its margin keeps the hopper from running. For the plain limits, use hopper-limits, or protect.
learner: SafetySAC1P
env: safety_sb3/Hopper-v0
env_kwargs:
  max_episode_steps: 300
n_envs: 32
steps: 600_000
hyperparameters:
  # A filter asks what any action is worth, so training tries them all.
  action_noise: {NormalActionNoise: {mean: [0, 0, 0], sigma: [0.6, 0.6, 0.6]}}
  n_steps: 2
  learning_rate: {LateDecay: {rate: 0.002}}
  gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.99, anneal_frac: 0.5}}
evaluation:
  episodes: 16
  every: 200_000
  env_kwargs: {max_episode_steps: null}
