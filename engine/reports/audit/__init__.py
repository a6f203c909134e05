"""Deriving a run's numbers again from its evidence."""
