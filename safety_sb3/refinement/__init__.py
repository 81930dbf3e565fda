"""`refine`: improve a learned controller, and then measure its value on real rollouts."""
