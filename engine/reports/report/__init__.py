"""Reports to share: Markdown, one HTML page, and results as CSV."""
