"""The ways to take a gradient step. Each algorithm has a plain one, and a fast one that is tested against it."""
