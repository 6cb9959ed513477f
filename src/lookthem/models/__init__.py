"""The card's base model, the image classifiers and their presets."""
