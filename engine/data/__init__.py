"""Cases: read from files, given ids, and split."""
