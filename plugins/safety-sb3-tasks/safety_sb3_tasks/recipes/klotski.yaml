learner: ReachAvoidMaskablePPO1P
env: safety_sb3/Klotski-v0
# Short episodes keep the steps near the starts. The value carries the rest of the way.
env_kwargs:
  curriculum: true
  detour: 6
  max_episode_steps: 16
n_envs: 256
steps: 6_000_000
hyperparameters:
  gamma: 0.995
  gamma_anneal: false
  gae_lambda: 0.5
  # With less entropy, the controller settles on moving one piece to and fro.
  ent_coef: 0.2
  n_steps: 16
  n_epochs: 2
  normalize_obs: false
  learning_rate: {LateDecay: {rate: 0.003}}
  policy_kwargs: {net_arch: [128, 128], optimizer_class: Soap}
evaluation:
  episodes: 1000
  env_kwargs: {curriculum: null, detour: null, max_episode_steps: null, max_depth: 20}
