"""Pure statistics: distributions, noise and paired tests."""
