"""Gradients of plain MLP policies, written out: at small widths, autograd costs more than the products."""
