"""What any room may use: errors, files, redaction, the shared records, statistics and config."""
