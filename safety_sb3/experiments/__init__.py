"""Recipes, run folders, sweeps, and the comparison of runs."""
