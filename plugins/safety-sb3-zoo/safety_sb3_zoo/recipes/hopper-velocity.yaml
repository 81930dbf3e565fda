# It needs safety-sb3-tasks.
learner: CumulativeGuardedSAC1P
env: safety_sb3/HopperVelocity-v0
n_envs: 32
steps: 1_000_000
hyperparameters:
  normalize_obs: true
  learning_starts: 5000
  gradient_steps: 2
  ctrl_update_period: 2
  tau: 0.02
  learning_rate: {LateDecay: {rate: 0.0015}}
  # Twice as low as SB3's, since a noisy policy must keep further from the limit.
  target_entropy: -6
  policy_kwargs: {net_arch: [96, 96], optimizer_class: Soap}
evaluation:
  episodes: 4
