"""A temporary database, so that a command can remember every call in bounded memory."""

import contextlib
import sqlite3
from collections.abc import Iterator


@contextlib.contextmanager
def scratch(table: str) -> Iterator[sqlite3.Connection]:
    """Open a database with one table, given as in `CREATE TABLE`.

    SQLite keeps a small cache in memory, and the rest in a private file that it deletes itself.
    """
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript("PRAGMA cache_size = -512; PRAGMA temp_store = FILE")
            database.execute(f"CREATE TABLE {table}")
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot write to the temporary directory: {error}") from error
