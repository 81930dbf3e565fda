learner: SafetySAC1P
env: safety_sb3/DoubleIntegrator-v0
n_envs: 64
steps: 300_000
hyperparameters:
  replay_buffer_class: PrioritizedReplayBuffer
  replay_buffer_kwargs: {alpha: 0.6, beta: 1.0}
evaluation:
  episodes: 500
