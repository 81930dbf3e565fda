learner: SafetySAC2P
env: safety_sb3/Go1-v0
env_kwargs:
  max_episode_steps: 200
n_envs: 64
steps: 2_500_000
hyperparameters:
  # A filter asks what any action is worth, so training tries them all. The last two entries are the push.
  action_noise:
    NormalActionNoise:
      mean: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
      sigma: [0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.3, 0.3]
  n_steps: 2
  learning_rate: {LateDecay: {rate: 0.0015}}
  gamma_anneal: {GeometricGammaAnneal: {init: 0.9, end: 0.98, anneal_frac: 0.5}}
  policy_kwargs: {net_arch: [128, 128], optimizer_class: Soap}
evaluation:
  episodes: 32
  every: 500_000
  env_kwargs: {max_episode_steps: null}
