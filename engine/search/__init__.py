"""Evaluating versions, proposing changes, keeping or discarding them, and the verdict."""
