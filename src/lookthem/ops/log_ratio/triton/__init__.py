"""The Triton backend of log-ratio attention. `scan` is its entry point."""
