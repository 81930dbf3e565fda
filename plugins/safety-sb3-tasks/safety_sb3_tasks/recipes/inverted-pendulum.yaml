learner: SafetySAC1P
env: safety_sb3/InvertedPendulum-v0
env_kwargs:
  max_episode_steps: 100
n_envs: 16
steps: 200_000
hyperparameters:
  # A filter asks what any action is worth, so training tries them all.
  action_noise: {NormalActionNoise: {mean: [0], sigma: [0.4]}}
evaluation:
  episodes: 32
  every: 50_000
  env_kwargs: {max_episode_steps: null}
