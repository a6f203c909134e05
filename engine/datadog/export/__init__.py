"""Spans and evaluations, from rows to requests."""
