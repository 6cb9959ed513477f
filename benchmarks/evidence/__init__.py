"""Token mixers compared at equal training time. See docs/evidence.md."""
