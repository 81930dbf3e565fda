learner: SafetySAC1P
env: safety_sb3/DoubleIntegrator-v0
n_envs: 64
steps: 400_000
evaluation:
  episodes: 500
