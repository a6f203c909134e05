"""Whoever makes a change: a model, the embedded model, a command or a person."""
