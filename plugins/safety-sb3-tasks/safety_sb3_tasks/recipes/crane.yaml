env: safety_sb3/Crane-v0
n_envs: 64
tensor: true
steps: 700_000
evaluation:
  episodes: 200
stages:
  goal: reach-and-stay
  threshold: 0.01
  first:
    learner: SafetySAC1P
    steps: 200_000
    env_kwargs:
      max_episode_steps: 20
    wrappers:
      # The box around the target: position, speed, the wire's angle and its rate.
      - with_starts:
          starts: {Box: {low: [-0.1, -0.05, -0.017, -0.017], high: [0.1, 0.05, 0.017, 0.017]}}
  second:
    learner: ReachAvoidSAC1P
    steps: 500_000
    env_kwargs:
      max_episode_steps: 50
    hyperparameters:
      gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.99, anneal_frac: 0.4}}
