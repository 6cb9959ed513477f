"""Training from a timm model: a head on its frozen features, or fine-tuning its last layers."""
