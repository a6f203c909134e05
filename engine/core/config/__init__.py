"""experiment.toml as typed models."""
