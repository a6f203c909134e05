"""Cases from Datadog and scores to it, through mcp, pup or rest."""
