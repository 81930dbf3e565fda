learner: SafetyRecurrentPPO1P
env: safety_sb3/DoubleIntegrator-v0
# One reading is too noisy to brake by, so the controller must remember.
wrappers:
  - with_noise: {observation: 0.2}
n_envs: 64
steps: 500_000
evaluation:
  episodes: 500
