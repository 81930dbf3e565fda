# It needs safety-sb3-tasks.
learner: CumulativeGuardedSAC1P
env: safety_sb3/HopperVelocity-v0
n_envs: 32
steps: 992_000
hyperparameters:
  normalize_obs: true
  learning_starts: 5000
  gradient_steps: 4
  ctrl_update_period: 2
  tau: 0.02
  learning_rate: {LateDecay: {rate: 0.0015}}
  policy_kwargs: {net_arch: [96, 96], optimizer_class: Soap}
  # Older steps were behind another filter.
  buffer_size: 250_000
  # With longer returns, or a higher discount, it may settle for standing.
  n_steps: 3
  # A noisy policy must keep further from the limit.
  final_target_entropy: -7
  intervention_cost: 0.5
  failure_rate: 0.001
  failure_cost: 1
  # The speed answers an action at once, so a short sight and plain units make the filter more exact.
  filter_kwargs: {gamma: 0.8, gamma_anneal: false, failure_penalty: 0, buffer_size: 250_000}
evaluation:
  episodes: 4
