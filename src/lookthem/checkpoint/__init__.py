"""The saved model: its config, its weights, its sources and the Hub."""
