"""The model card's operator."""
