"""Numba backends of ratio attention."""
