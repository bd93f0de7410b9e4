"""Sanitization of build output, and logging."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun_runtimes.formatting import log_warning, sanitize_build_output


@pytest.mark.parametrize(
    "url",
    [
        *(
            "https://user:hunter2@example.com/simple",
            "https://hunter2@example.com",
            "git+ssh://a:hunter2@example.com/x@v1",
        ),
        *(
            "https://example.com/hunter2/simple",
            "https://example.com?key=hunter2",
            "https://a:hunter2/@example.com/x",
        ),
        "https://example.com/hunter2@v1",
    ],
)
def test_sanitized_url_keeps_only_host(url):
    assert sanitize_build_output(f"Failed to fetch `{url}` today").endswith("://example.com/...` today")
    assert "hunter2" not in sanitize_build_output(url)


@given(st.text())
def test_sanitized_output_has_no_control_characters(text):
    assert sanitize_build_output(text).replace("\n", "").isprintable()


def test_url_truncated_inside_its_password_is_removed():
    assert "hunter" not in sanitize_build_output("-" * 980 + " https://user:hunter2@example.com/simple")


def test_log_message_omits_url_password(caplog):
    log_warning("Cannot reach https://user:hunter2@example.com")
    assert caplog.messages == ["Cannot reach https://user:[redacted]@example.com"]


CONCURRENT_IMPORT_PROGRAM = """
import sys, threading
from toolrun_runtimes.formatting import log_info

thread = threading.Thread(target=log_info, args=["message"])

def log_during_import(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith("logging/__init__.py"):
        thread.start()
        thread.join(0.2)

sys.addaudithook(log_during_import)
import logging
thread.join()
"""


def test_log_info_waits_for_a_thread_that_is_importing_logging():
    process = subprocess.run([sys.executable, "-c", CONCURRENT_IMPORT_PROGRAM], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
