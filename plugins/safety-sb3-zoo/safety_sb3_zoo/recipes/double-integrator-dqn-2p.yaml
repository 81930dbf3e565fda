learner: SafetyDQN2P
env: safety_sb3/DoubleIntegrator-v0
env_kwargs:
  discrete: true
  disturbance: 0.5
n_envs: 64
steps: 1_000_000
evaluation:
  episodes: 500
