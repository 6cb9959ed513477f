"""Prediction, evaluation and explanation with a saved model."""
