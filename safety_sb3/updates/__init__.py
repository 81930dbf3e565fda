"""Gradient steps by autograd. `kernels` compiles the same steps, and is tested against these."""
