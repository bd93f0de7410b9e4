"""A write grant for a SQLite database includes its journals, and nothing else in the directory."""

import os
import sqlite3
from contextlib import closing

import pytest

from toolrun import InvalidPolicy, ToolError

TOOLS_SOURCE = """
import sqlite3

def add_row(journal_mode: str = "", options: dict = {}):
    connection = sqlite3.connect("notes.db", **options)
    if journal_mode:
        connection.execute(f"PRAGMA journal_mode={journal_mode}")
    connection.execute("CREATE TABLE IF NOT EXISTS notes (text)")
    connection.execute("INSERT INTO notes VALUES ('kept')")
    connection.commit()
    connection.execute("INSERT INTO notes VALUES ('discarded')")
    connection.rollback()
    (row_count,) = connection.execute("SELECT count(*) FROM notes").fetchone()
    connection.close()
    return row_count

def write_other_file():
    open("notes.db-other", "w")
"""


def count_rows(connection):
    return connection.execute("SELECT count(*) FROM notes").fetchone()[0]


@pytest.mark.parametrize(
    "arguments", [{}, {"journal_mode": "WAL"}, {"journal_mode": "DELETE"}, {"options": {"autocommit": False}}]
)
def test_file_grant_is_enough_and_leaves_no_journal(create_executor, project, arguments):
    for first_count in (1, 3):
        with create_executor(TOOLS_SOURCE, write=["notes.db"]) as executor:
            assert [executor.run("add_row", arguments) for _ in range(2)] == [first_count, first_count + 1]
            with pytest.raises(ToolError, match="PermissionError"):
                executor.run("write_other_file")
        assert sorted(os.listdir(project)) == ["notes.db", "tools.py"]
    with closing(sqlite3.connect("notes.db")) as connection:
        assert count_rows(connection) == 4


def test_journals_of_an_open_connection_are_kept(create_executor):
    with closing(sqlite3.connect("notes.db")) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("CREATE TABLE notes (text)")
        with create_executor(TOOLS_SOURCE, write=["notes.db"]) as executor:
            executor.run("add_row")
        assert os.path.exists("notes.db-wal") and os.path.exists("notes.db-shm")
        assert count_rows(connection) == 1


def test_unused_grant_leaves_no_file(create_executor, project):
    with create_executor(TOOLS_SOURCE, write=["notes.db"]) as executor:
        executor.add("add_row")
    assert os.listdir(project) == ["tools.py"]


def test_journal_that_is_a_symlink_is_refused(create_executor, write_file, project):
    (project / "notes.db-wal").symlink_to(write_file("private.txt", "canary"))
    with pytest.raises(InvalidPolicy, match="journal is not a regular file"):
        create_executor(TOOLS_SOURCE, write=["notes.db"]).run("add_row")
    assert (project / "private.txt").read_text() == "canary"
