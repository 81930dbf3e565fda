# It needs safety-sb3-tasks. Every episode of the env begins at the classic start, 116 moves from a solution.
learner: ReachAvoidNoveltyDQN1P
env: safety_sb3/Klotski-v0
env_kwargs:
  classic: true
  max_episode_steps: 300
n_envs: 256
steps: 4_000_000
hyperparameters:
  novelty: counts
  novel_actions: 1.0
  novel_starts: 0.9
  gamma: 0.998
  gamma_anneal: false
  normalize_obs: false
  train_freq: 4
  gradient_steps: 4
evaluation:
  episodes: 1
  env_kwargs: {max_episode_steps: null}
