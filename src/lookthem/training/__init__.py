"""Training a classifier. `run.train` is the entry point, and `config.TrainConfig` its options."""
