"""Checks of what a learner has learned."""
