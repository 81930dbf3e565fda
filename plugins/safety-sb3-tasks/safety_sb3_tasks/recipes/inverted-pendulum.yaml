learner: SafetySAC1P
env: safety_sb3/InvertedPendulum-v0
env_kwargs:
  max_episode_steps: 100
n_envs: 16
steps: 300_000
hyperparameters:
  # A filter asks what any action is worth, so training tries them all.
  action_noise: {NormalActionNoise: {mean: [0], sigma: [0.4]}}
  n_steps: 2
  # With a discount nearer to 1, nothing draws the cart back to the middle, and it creeps into the end of the rail.
  gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.99, anneal_frac: 0.5}}
evaluation:
  episodes: 32
  every: 100_000
  env_kwargs: {max_episode_steps: null}
