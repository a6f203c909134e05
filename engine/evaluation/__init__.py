"""Scoring a version on cases, comparing versions, and the gate."""
