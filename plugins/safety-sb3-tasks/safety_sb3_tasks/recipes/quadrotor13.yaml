learner: SafetySAC1P
env: safety_sb3/Quadrotor13-v0
n_envs: 64
steps: 1_500_000
refine: true
evaluation:
  episodes: 1000
  every: 500_000
