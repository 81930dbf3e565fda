"""Stepping envs: batches of either kind, the step record, and the episode runner."""
