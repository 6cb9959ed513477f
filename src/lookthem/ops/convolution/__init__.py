"""Kernels for the layers of a network whose weights are fixed. They have no gradients."""
