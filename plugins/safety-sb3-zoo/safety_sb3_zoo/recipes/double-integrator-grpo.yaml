learner: SafetyGRPO1P
env: safety_sb3/DoubleIntegrator-v0
n_envs: 64
steps: 1_500_000
evaluation:
  episodes: 500
# GRPO learns no value, so refinement fits one.
refine:
  improve: false
