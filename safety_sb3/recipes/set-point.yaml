learner: ReachAvoidSAC1P
env: safety_sb3/DoubleIntegrator-v0
env_kwargs:
  goal_conditioned: true
n_envs: 64
steps: 200_000
hyperparameters:
  replay_buffer_class: HindsightReplayBuffer
  gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.99, anneal_frac: 0.4}}
evaluation:
  episodes: 500
