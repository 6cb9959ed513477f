"""Triton backends of ratio attention."""
