"""The demo: a small real project, written to disk and run like any other."""
