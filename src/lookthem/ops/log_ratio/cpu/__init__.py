"""The Numba backend of log-ratio attention."""
