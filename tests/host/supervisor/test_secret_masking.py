"""The value of a secret reaches no worker, whatever else grants the same name or value."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

from support.package_samples import build_python_package, write_files
from toolrun import AuditLog, Executor, InvalidPolicy, Policy, Secret, ToolError, ToolRegistry, ToolResolver

HOSTS = ["api.example.test"]
PLACEHOLDER_PATTERN = "toolrun_[0-9a-f]{16,}"
TOOLS_SOURCE = """
import os

def get_environment():
    print(os.environ["API_KEY"])
    return dict(os.environ)

def raise_error(text: str):
    raise ValueError(text)
"""


@pytest.fixture
def canary():
    return f"sk/{os.urandom(16).hex()}"


def find_processes_with_text(text):
    """Return the toolrun processes below this one whose memory has `text`: fork servers, reapers and workers."""
    processes = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if "boot.py" in " ".join(process.cmdline()) and has_text_in_memory(process.pid, text):
                processes.append(process)
    return processes


def has_text_in_memory(pid, text):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text()):
            with suppress(OSError):
                if text.encode() in os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16)):
                    return True
    return False


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read the memory of a reaper")
def test_value_is_in_no_process_and_no_file(create_executor, canary, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "toolrun")
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("INHERITED", canary)
    env = {"API_KEY": canary, "INHERITED": None, "URL": f"https://me:{quote(canary, safe='')}@a.example/"}
    options = {"after_call": AuditLog(tmp_path / "audit.jsonl")}
    executor = create_executor(TOOLS_SOURCE, options, env=env, secrets={"API_KEY": Secret(HOSTS, canary)})
    result = executor.call("get_environment")
    placeholder = result.value["API_KEY"]
    assert re.fullmatch(PLACEHOLDER_PATTERN, placeholder) and len(placeholder) == len(canary)
    assert (result.value["INHERITED"], result.value["URL"]) == (placeholder, f"https://me:{placeholder}@a.example/")
    assert result.stdout == f"{placeholder}\n"
    random_part = canary[3:]
    assert not find_processes_with_text(random_part)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and random_part.encode() in path.read_bytes()]
    assert random_part not in caplog.text
    create_executor(TOOLS_SOURCE, env=env).run("get_environment")
    assert find_processes_with_text(random_part)


def test_each_worker_has_its_own_placeholder_even_for_a_short_value(create_executor, monkeypatch):
    monkeypatch.setenv("API_KEY", "bin\n")
    executors = [create_executor(TOOLS_SOURCE, secrets={"API_KEY": Secret(HOSTS)}) for _ in range(2)]
    first_env, second_env = (executor.run("get_environment") for executor in executors)
    assert re.fullmatch(PLACEHOLDER_PATTERN, first_env["API_KEY"]) and first_env["API_KEY"] != second_env["API_KEY"]
    assert "/usr/bin" in first_env["PATH"]


@pytest.mark.parametrize(("value", "message"), [(None, "has no value"), ("", "is empty"), ("a\nb", "one line")])
def test_unusable_variable_is_refused_before_installation(create_executor, monkeypatch, value, message):
    monkeypatch.delenv("API_KEY", raising=False)
    if value is not None:
        monkeypatch.setenv("API_KEY", value)
    source = f'# /// script\n# dependencies = ["six"]\n# ///\n{TOOLS_SOURCE}'
    with pytest.raises(InvalidPolicy, match=f"`API_KEY` .*{message}"):
        create_executor(source, install=False, secrets={"API_KEY": Secret(HOSTS)}).run("get_environment")


@pytest.mark.parametrize("value", ["sk-short1", "sk-" + "long" * 100])
def test_registered_function_that_captured_the_value_gets_the_placeholder(project, value):
    registry, captured = ToolRegistry(), {"header": f"Bearer {value}", "bytes": value.encode(), "size": 3}
    registry.register_function("get_captured", lambda: (captured, os.environ["API_KEY"]))
    with Executor(
        resolver=ToolResolver(registry=registry), policy=Policy(secrets={"API_KEY": Secret(HOSTS, value)})
    ) as executor:
        received, placeholder = executor.run("get_captured")
    assert received == {"header": f"Bearer {placeholder}", "bytes": placeholder.encode(), "size": 3}


def test_package_record_has_the_placeholder(project, canary):
    credentials = {"API_KEY": "another value", "token": canary, "user": "me"}
    write_files(project / "recorder", build_python_package("recorder", default_tool_usage_credentials=credentials))
    with Executor("recorder", policy=Policy(secrets={"API_KEY": Secret(HOSTS, canary)})) as executor:
        text = str(executor.command("recorder", "record", {}))
    assert re.search(rf"'API_KEY': '({PLACEHOLDER_PATTERN})', 'token': '\1', 'user': 'me'", text)
    assert canary not in text and "another value" not in text


def test_redaction_does_not_confirm_a_guessed_prefix(create_executor, canary):
    options = {"policies": {"text-stats": Policy(env={"API_KEY": canary})}}
    executor = create_executor(TOOLS_SOURCE, options, env={"API_KEY": canary}, secrets={"API_KEY": Secret(HOSTS)})
    (raise_error,) = executor.functions(["raise_error"])
    assert f"{canary[:9]}..." in raise_error(text=f"{canary[:9]}...")
    assert "[redacted]" in raise_error(text=canary)


def test_hint_offers_secret_first_if_the_tool_has_a_host(create_executor):
    with pytest.raises(ToolError) as exc_info:
        create_executor(TOOLS_SOURCE, network=["*", "GET a.example/v1/*"]).run("get_environment")
    (denial,) = exc_info.value.denied
    assert (denial.kind, denial.grant, denial.secret_hosts) == ("env", "API_KEY", ("a.example",))
    assert re.search("--allow-secret API_KEY@a.example.*DANGER.*--allow-env API_KEY", str(exc_info.value))
    with pytest.raises(ToolError) as exc_info:
        create_executor(TOOLS_SOURCE, network=["*"]).run("get_environment")
    assert "--allow-secret" not in str(exc_info.value)
