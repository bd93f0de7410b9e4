"""The names by which both the host and the worker recognize the files of a SQLite database."""

SQLITE_EXTENSIONS = (".db", ".db3", ".sqlite", ".sqlite3")
SQLITE_JOURNAL_SUFFIXES = ("-journal", "-wal", "-shm")
