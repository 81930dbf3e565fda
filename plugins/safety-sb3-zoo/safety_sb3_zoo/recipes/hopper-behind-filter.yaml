# It needs safety-sb3-tasks. CumulativePPO1P is SB3's PPO, with SB3's defaults.
learner: CumulativePPO1P
env: safety_sb3/Hopper-v0
wrappers:
  # For a filter of your own, give the folder of a run that you have certified with --nominal.
  - with_filter: {shield: "safety_sb3_tasks:HOPPER_FILTER"}
n_envs: 4
steps: 150_000
hyperparameters:
  normalize_obs: true
  n_steps: 512
  batch_size: 256
evaluation:
  episodes: 10
