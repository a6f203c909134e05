"""Model clients, and the gate that meters every call."""
