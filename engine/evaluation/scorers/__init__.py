"""Scorers, and the judge with its sealed prompt."""
