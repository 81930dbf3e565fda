"""`protect`, and the stages that it arranges."""
