"""Errors, files, devices and processes, for every package above the layers."""
