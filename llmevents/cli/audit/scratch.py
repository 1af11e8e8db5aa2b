"""A temporary database, for what a command must remember of every call without growing."""

import contextlib
import sqlite3
from collections.abc import Iterator


@contextlib.contextmanager
def scratch(table: str) -> Iterator[sqlite3.Connection]:
    """SQLite keeps it in a small cache, and the rest in a private file that it deletes itself."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA cache_size = -512; PRAGMA temp_store = FILE")
            database.execute(f"CREATE TABLE {table}")
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot write to the temporary directory: {error}") from error
