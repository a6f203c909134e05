"""The experiment engine. It imports no UI and prints nothing."""
