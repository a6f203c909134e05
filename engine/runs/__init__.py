"""The run folder: its event log, its state, and what people add to it."""
