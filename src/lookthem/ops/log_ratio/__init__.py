"""Log-ratio attention."""
