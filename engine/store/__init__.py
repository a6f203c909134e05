"""The run folder: its event log, the fold of that into state, and what people add."""
