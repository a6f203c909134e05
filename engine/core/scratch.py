"""A place on disk for what is too large for memory, and is needed only for now."""

import sqlite3


def scratch_database(tables: str) -> sqlite3.Connection:
    # With no name, SQLite makes a file that nobody else can open, and that a kill removes.
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; {tables}")
    return database
