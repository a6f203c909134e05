"""The run folders of Datadog's auto-experiment skill, which have no event log."""
