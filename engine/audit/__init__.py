"""Opening runs that anyone wrote, and deriving their numbers again."""
