"""Exporting spans and evaluations to Datadog."""
