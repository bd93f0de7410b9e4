import os

import pytest

from toolrun import InvalidPolicy
from toolrun.permissions.env_file import read_env_file

ENV_FILE_TEXT = """\
KEY=abc=def
# A comment.

export CITY = "São Paulo"  # another
PEM='one
two'
EMPTY=
"""
NAMES_ARGUMENT = 'names=["KEY", "CITY", "HOST_VARIABLE"]'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_values_are_independent_of_encoding_and_line_endings(project, encoding, newline):
    (project / ".env").write_text(ENV_FILE_TEXT, encoding, newline=newline)
    assert read_env_file(".env") == {"KEY": "abc=def", "CITY": "São Paulo", "PEM": "one\ntwo", "EMPTY": ""}


def test_tool_receives_all_variables_or_only_those_named_by_allow_env(tools_file, write_file, run_toolrun, monkeypatch):
    write_file(".env", ENV_FILE_TEXT)
    monkeypatch.setenv("HOST_VARIABLE", "from the host")
    assert run_toolrun("env", NAMES_ARGUMENT).parse_json() == [None, None, None]
    assert run_toolrun("env", NAMES_ARGUMENT, "--env-file", ".env").parse_json() == ["abc=def", "São Paulo", None]
    process = run_toolrun(
        "env", NAMES_ARGUMENT, "--env-file", ".env", "--allow-env", "KEY", "--allow-env", "HOST_VARIABLE"
    )
    assert process.parse_json() == ["abc=def", None, "from the host"]
    run_toolrun("cat", "path=.env", "--env-file", ".env", exit_code=1)


def test_later_file_overrides_earlier_file_and_flag_value_overrides_both(tools_file, write_file, run_toolrun):
    write_file(".env", ENV_FILE_TEXT)
    write_file(".env.local", "KEY=local\nCITY=local")
    flags = ["--env-file=.env", "--env-file=.env.local", "--allow-env=KEY", "--allow-env=CITY=flag"]
    assert run_toolrun("env", NAMES_ARGUMENT, *flags).parse_json() == ["local", "flag", None]


def test_env_file_cannot_read_host_variables(write_file, monkeypatch):
    monkeypatch.setenv("SECRET", "canary")
    write_file(".env", 'SECRET\nA=${SECRET}\nB="$SECRET"')
    assert read_env_file(".env") == {"A": "${SECRET}", "B": "$SECRET"}


def test_symlink_outside_working_directory_is_rejected(write_file, tmp_path):
    (tmp_path / "credentials").write_text("KEY=canary")
    os.symlink(tmp_path / "credentials", ".env")
    with pytest.raises(InvalidPolicy, match=r"through a symlink to .*, outside the working directory"):
        read_env_file(".env")
    assert read_env_file(str(tmp_path / "credentials")) == {"KEY": "canary"}


def test_env_file_can_be_a_pipe(project):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"KEY=piped\n")
    os.close(write_fd)
    assert read_env_file(f"/dev/fd/{read_fd}") == {"KEY": "piped"}
    os.close(read_fd)


@pytest.mark.parametrize(
    "line", [b'KEY="hunter2', b"KEY hunter2", b"KEY: hunter2", b"KEY=hunter2\0", b"KEY=hunter2\xe9"]
)
def test_malformed_line_error_has_line_number_and_omits_content(project, line):
    (project / ".env").write_bytes(b"AA=1\n\n\n" + line + b"\n")
    with pytest.raises(InvalidPolicy, match=r"\.env, line 4") as error_info:
        read_env_file(".env")
    assert "hunter2" not in str(error_info.value)
