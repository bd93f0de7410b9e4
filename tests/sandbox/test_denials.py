"""Each denial suggests the narrowest grant, and the call succeeds with that grant."""

import logging
import sys

import pytest

from toolrun import ToolError

# The tool's source code, and the `Policy` field and grant that it needs.
DENIED_ACTIONS = {
    "open": ("open('data/a.txt').read()", "read", "data/a.txt"),
    "pathlib": ("import pathlib; pathlib.Path('data/a.txt').read_text()", "read", "data/a.txt"),
    "listdir": ("os.listdir('data')", "read", "data/"),
    "listdir of cwd": ("os.listdir()", "read", "./"),
    "write": ("open('report.txt', 'w').write('x')", "write", "report.txt"),
    "append": ("open('data/a.txt', 'a').write('x')", "write", "data/a.txt"),
    "makedirs": ("os.makedirs('data/x/y', exist_ok=True)", "write", "data/x/"),
    "delete": ("os.remove('data/a.txt')", "write", "data/"),
    "sqlite": (
        "import sqlite3; sqlite3.connect('data/new.db').execute('create table t(x)')",
        "write",
        "data/new.db",
    ),
    "child process": ("subprocess.run(['cat', 'data/a.txt'], check=True)", "read", "data/a.txt"),
    "environment variable": ("os.environ['CANARY']", "env", "CANARY"),
}


@pytest.fixture(autouse=True)
def denied_file_and_variable(write_file, monkeypatch):
    write_file("data/a.txt", "a")
    monkeypatch.setenv("CANARY", "secret")


@pytest.mark.parametrize("action", DENIED_ACTIONS)
def test_suggested_grant_allows_the_denied_call(create_sandbox, action):
    source, field, grant = DENIED_ACTIONS[action]
    with pytest.raises(ToolError) as exc_info:
        create_sandbox()(source)
    assert [(denial.kind, denial.grant) for denial in exc_info.value.denied] == [(field, grant)]
    assert f"`--allow-{field} {grant}`, or `Policy({field}=[{grant!r}])`" in str(exc_info.value)
    if action not in ("sqlite", "child process", "environment variable"):
        assert exc_info.value.type == "PermissionError"
    assert create_sandbox(**{field: [grant]}).call(source).denied == ()


def test_network_denial_reports_host_and_port(create_sandbox):
    with pytest.raises(ToolError) as exc_info:
        create_sandbox()("import urllib.request; urllib.request.urlopen('https://api.example.test/')")
    assert "`attempt` tried to reach api.example.test:443. Allow it with `--allow-net api.example.test`" in str(
        exc_info.value
    )


@pytest.mark.parametrize(
    "source",
    [
        "try: open('data/a.txt')\nexcept OSError: pass",
        "os.path.exists('data/a.txt') and os.access('data/a.txt', os.R_OK) and subprocess.run(['cat', 'data/a.txt'])",
        "import glob; glob.glob('data/*.txt')",
        "os.getenv('CANARY')",
    ],
)
def test_denial_handled_by_the_tool_is_reported_only_for_that_call(create_sandbox, source, caplog):
    runner = create_sandbox()
    assert len(runner.call(source).denied) == 1
    assert runner.call("pass").denied == ()
    with caplog.at_level(logging.WARNING, "toolrun"):
        runner.executor.run("attempt", {"source": source, "names": {}})
    assert "--allow-" in caplog.text


def test_library_probes_and_nonexistent_targets_are_not_reported(create_sandbox):
    source = """
    import mimetypes, shutil, tempfile, webbrowser, locale, importlib.metadata, netrc
    mimetypes.init(), shutil.which("nothing"), tempfile.gettempdir(), list(importlib.metadata.distributions())
    os.getenv("NOT_SET_ANYWHERE"), os.path.exists("missing.txt")
    socket.getfqdn(), socket.gethostbyname(socket.gethostname())
    """
    assert create_sandbox().call(source).denied == ()


def test_load_dotenv_succeeds_and_denial_suggests_env_file_flag(create_sandbox, write_file):
    write_file(".env", "KEY=secret")
    result = create_sandbox(venv=sys.prefix).call(
        "import dotenv; dotenv.load_dotenv('.env'); result = os.getenv('KEY')"
    )
    assert result.value is None
    assert ["`--env-file .env`" in str(denial) for denial in result.denied] == [True]


def test_placeholder_for_write_grant_appears_nonexistent_until_written(create_sandbox):
    source = """
    result = [os.path.exists("notes.json")]
    try:
        open("notes.json")
    except FileNotFoundError:
        open("notes.json", "w").close()
    result.append(os.path.exists("notes.json"))
    """
    assert create_sandbox(write=["notes.json"])(source) == [False, True]


def test_denial_for_nonexistent_file_suggests_the_file_not_its_directory(create_sandbox):
    with pytest.raises(ToolError) as exc_info:
        create_sandbox()("open('absent/notes.md')")
    assert "It does not exist. Once it does, allow it with `--allow-read absent/notes.md`" in str(exc_info.value)


def test_denial_message_escapes_control_and_shell_characters(create_sandbox):
    with pytest.raises(ToolError) as exc_info:
        create_sandbox()("open(name, 'w')", name="a; rm `b` \x1b[2J\nc")
    assert "\x1b" not in str(exc_info.value) and "\n" not in str(exc_info.value.denied[0])
    with pytest.raises(ToolError, match=r"`--allow-write 'a; \$\(b\)'`"):
        create_sandbox()("open(name, 'w')", name="a; $(b)")


def test_denials_that_are_expensive_to_validate_are_dropped(create_sandbox):
    source = """
    from toolrun_worker import denial_tracking
    os.chdir(os.environ["HOME"])
    for index in range(1500):
        os.symlink(str(index + 1), str(index))
    denial_tracking.record_denial(denial_tracking.DeniedAccess("read", os.path.abspath("0").encode()))
    long_unicode_host = "".join(map(chr, range(0x4E00, 0x5200)))
    denial_tracking.record_denial(denial_tracking.DeniedAccess("network", long_unicode_host.encode()))
    """
    assert create_sandbox().call(source).denied == ()
