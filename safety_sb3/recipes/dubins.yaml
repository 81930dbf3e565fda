learner: ReachAvoidSAC1P
env: safety_sb3/Dubins-v0
n_envs: 64
steps: 500_000
evaluation:
  episodes: 500
