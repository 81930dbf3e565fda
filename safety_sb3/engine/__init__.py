"""What the learners stand on. Nothing here is public."""
