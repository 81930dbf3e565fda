learner: SafetySAC2P
env: safety_sb3/PlanarQuadrotor-v0
env_kwargs:
  mass_spread: 0.15
tensor: true
wrappers:
  - with_delay: {steps: 2}
  - with_noise: {observation: [0.01, 0.01, 0.01, 0.05, 0.05, 0.05]}
n_envs: 64
steps: 1_000_000
hyperparameters:
  history: 2
refine:
  nominal: safety_sb3_tasks.quadrotor:pd_driver
evaluation:
  every: 250_000
