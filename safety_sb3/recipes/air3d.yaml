learner: SafetyPPO2P
env: safety_sb3/Air3D-v0
n_envs: 64
steps: 1_500_000
evaluation:
  episodes: 500
