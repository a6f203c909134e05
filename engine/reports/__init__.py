"""What screens, reports and the terminal show of a run."""
