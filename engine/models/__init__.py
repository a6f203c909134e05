"""Model clients, and the meter that every call passes."""
