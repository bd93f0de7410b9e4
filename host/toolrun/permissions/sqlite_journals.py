"""A write grant for a SQLite database includes the journal files that SQLite keeps next to it.

A database is recognized by its extension. The host must not open it: closing any descriptor of a file releases all of
the process's POSIX locks on that file, including those of the caller's own connections.
"""

import errno
import os
import stat
import subprocess
import sys
from contextlib import suppress
from typing import override

from toolrun.permissions.placeholders import GrantedFile
from toolrun_worker.protocol.database_files import SQLITE_JOURNAL_SUFFIXES

# Every open connection in WAL mode, and every transaction, holds a lock on these bytes of the database.
_DELETE_JOURNALS_SCRIPT = """
import fcntl, os, sys
path = sys.argv[1]
fcntl.lockf(os.open(path, os.O_RDWR | os.O_NOFOLLOW), fcntl.LOCK_EX | fcntl.LOCK_NB, 512, 2**30)
for suffixes in ["-journal"], ["-wal", "-shm"]:
    if not os.path.exists(path + suffixes[0]) or not os.path.getsize(path + suffixes[0]):
        for suffix in suffixes:
            if os.path.exists(path + suffix):
                os.unlink(path + suffix)
"""
_DELETE_TIMEOUT_SECONDS = 10


class GrantedDatabase(GrantedFile):
    """A `GrantedFile` for a database. The last worker to release it deletes its journals if they are empty."""

    @override
    def create_if_missing(self) -> None:
        super().create_if_missing()
        for journal_path in (self._path + suffix for suffix in SQLITE_JOURNAL_SUFFIXES):
            with suppress(FileExistsError):
                # A journal contains the database's data, so it gets the same mode.
                os.close(os.open(journal_path, os.O_CREAT | os.O_EXCL, os.stat(self._path).st_mode & 0o666))
            if not stat.S_ISREG(os.lstat(journal_path).st_mode):
                raise OSError(errno.EINVAL, "its journal is not a regular file", journal_path)

    @override
    def _delete_if_unwritten(self) -> None:
        # Another program may be using the journals. A separate process can take SQLite's lock to rule that out.
        with suppress(subprocess.TimeoutExpired):
            argv = [sys.executable, "-I", "-S", "-c", _DELETE_JOURNALS_SCRIPT, self._path]
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DELETE_TIMEOUT_SECONDS)
        super()._delete_if_unwritten()
