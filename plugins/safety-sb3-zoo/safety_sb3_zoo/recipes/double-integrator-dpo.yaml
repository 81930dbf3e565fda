learner: SafetyDPO1P
env: safety_sb3/DoubleIntegrator-v0
n_envs: 64
steps: 500_000
evaluation:
  episodes: 500
# To improve a cloned controller, add: warm_start: {model: FILE}
refine:
  improve: false
