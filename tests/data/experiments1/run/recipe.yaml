format_version: 1
learner: ReachAvoidSAC1P
env: safety_sb3/DoubleIntegrator-v0
env_kwargs:
  max_episode_steps: 20
  goal_conditioned: true
wrappers: []
n_envs: 4
steps: 256
seed: 1
checkpoint_every: 256
threads: 1
hyperparameters:
  policy_kwargs:
    net_arch: [8]
  learning_starts: 64
  batch_size: 16
  replay_buffer_class: HindsightReplayBuffer
episode_metrics: {}
evaluation:
  every: 128
  episodes: 8
  env_kwargs: {}
python_path: []
versions:
  python: 3.11.7
  safety-sb3: 0.1.0
  stable-baselines3: 2.9.2
  torch: 2.13.0+cpu
  gymnasium: 1.4.0
  numpy: 2.4.6
  safety-sb3-lipschitz: 0.1.0
  safety-sb3-contrib: 0.1.0
  safety-sb3-logs: 0.1.0
  safety-sb3-tasks: 0.1.0
