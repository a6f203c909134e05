"""What any layer may use: errors, files, redaction, text, HTTP and retries."""
