"""The user's git repository and our worktree of it."""
