learner: SafetyCrossQ1P
env: safety_sb3/DoubleIntegrator-v0
n_envs: 64
steps: 300_000
evaluation:
  episodes: 500
