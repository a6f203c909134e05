"""Describing failures, grouping them, and following the groups."""
