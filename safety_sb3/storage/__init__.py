"""What buffers are made of: columns, the rollout, and the recursion for returns."""
