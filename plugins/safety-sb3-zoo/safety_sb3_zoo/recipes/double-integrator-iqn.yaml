learner: SafetyIQN1P
env: safety_sb3/DoubleIntegrator-v0
env_kwargs:
  discrete: true
n_envs: 64
steps: 300_000
hyperparameters:
  act_on_quantile: 0.1
evaluation:
  episodes: 500
