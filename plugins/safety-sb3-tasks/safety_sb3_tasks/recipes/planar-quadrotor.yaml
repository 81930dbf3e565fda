learner: SafetySAC2P
env: safety_sb3/PlanarQuadrotor-v0
n_envs: 64
steps: 1_000_000
refine:
  nominal: safety_sb3_tasks.quadrotor:pd_driver
evaluation:
  every: 250_000
