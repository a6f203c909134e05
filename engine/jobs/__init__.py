"""What the commands do, each under the one driver."""
