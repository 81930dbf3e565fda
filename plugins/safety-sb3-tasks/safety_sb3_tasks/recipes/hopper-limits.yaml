learner: SafetySAC1P
env: safety_sb3/HopperLimits-v0
n_envs: 32
steps: 600_000
hyperparameters:
  # Whole episodes and mild noise, so that training also sees a crouch that takes hundreds of steps.
  action_noise: {NormalActionNoise: {mean: [0, 0, 0], sigma: [0.3, 0.3, 0.3]}}
  n_steps: 2
  learning_rate: {LateDecay: {rate: 0.002}}
  gamma_anneal: {GeometricGammaAnneal: {init: 0.95, end: 0.995, anneal_frac: 0.5}}
evaluation:
  episodes: 16
  every: 300_000
