"""Writing files whole, and the format and size limits of checkpoints."""
