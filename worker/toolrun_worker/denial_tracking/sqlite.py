"""Wraps `sqlite3.connect`, so that a grant for a database file is enough to use the database.

The host grants the journal files together with the database. A tool can write a granted file but cannot delete it, so
SQLite must truncate its journals instead. That is equally durable.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from toolrun_worker.protocol.database_files import SQLITE_EXTENSIONS
from toolrun_worker.protocol.messages import AccessType


def patch_sqlite(
    sqlite: Any, writable_paths: list[str], record_if_denied: Callable[[object, AccessType], object]
) -> None:
    """Replace `connect` in the module `sqlite`, which has just been imported."""
    import atexit

    connect = sqlite.connect
    file_grants = {path for path in writable_paths if f"{path}-journal" in writable_paths}

    def connect_with_tracking(database: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            connection = connect(database, *args, **kwargs)
        except sqlite.OperationalError:
            path = _get_database_path(database, kwargs.get("uri"))
            if kwargs.get("uri") and "mode=ro" in os.fsdecode(database):
                record_if_denied(path, "read")
            else:
                # The host recognizes a database by its extension. Any other needs its directory, for the journals.
                record_if_denied(path, "write" if path.endswith(SQLITE_EXTENSIONS) else "modify_directory")
            raise
        if file_grants and (path := os.path.realpath(_get_database_path(database, kwargs.get("uri")))) in file_grants:
            with suppress(sqlite.Error):
                if connection.execute("PRAGMA journal_mode").fetchone()[0] == "delete":
                    connection.execute("PRAGMA journal_mode=TRUNCATE").fetchone()
                # With `autocommit=False`, these statements have taken a read lock.
                connection.rollback()
            connection.set_authorizer(partial(prepare_journal_mode, path))
        return connection

    def prepare_journal_mode(path: str, action: int, name: str | None, value: str | None, *_: object) -> Any:
        """An authorizer for the two changes of the journal mode that would delete the rollback journal."""
        is_mode_change = action == sqlite.SQLITE_PRAGMA and str(name).lower() == "journal_mode"
        journal_mode = str(value).lower() if is_mode_change else None
        if journal_mode == "wal":
            # From this mode, the change to the database's header needs no journal file.
            with suppress(sqlite.Error), closing(connect(path)) as connection:
                if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                    connection.executescript("PRAGMA journal_mode=MEMORY; PRAGMA journal_mode=WAL")
        return sqlite.SQLITE_IGNORE if journal_mode == "delete" else sqlite.SQLITE_OK

    def truncate_write_ahead_logs() -> None:
        """SQLite would apply a leftover log to any database that later replaces this one."""
        for path in file_grants:
            with suppress(OSError, sqlite.Error):
                if os.path.getsize(f"{path}-wal"):
                    with closing(connect(path, timeout=0)) as connection:
                        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    sqlite.connect = sqlite.dbapi2.connect = connect_with_tracking
    if file_grants:
        atexit.register(truncate_write_ahead_logs)


def _get_database_path(database: Any, is_uri: object) -> str:
    path = os.fsdecode(database)
    if not (is_uri and path.startswith("file:")):
        return path
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(path).path)
