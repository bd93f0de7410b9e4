"""Small packages as `{path: content}`, and functions that write them as directories or archives."""

import io
import json
import tarfile
import textwrap
import zipfile
from pathlib import Path

import toolrun

ECHO_SOURCE = """
class AgentSpaceV1Tool:
    def __init__(self, tool_id, tool_data):
        self.record, self.calls = tool_data, 0

    def execute(self, input_data):
        self.calls += 1
        return input_data

    def execute_command(self, name, data):
        return {"record": self.record, "calls": self.calls, "data": data}[name]
"""
TEXT_STATS_DIRECTORY = Path(toolrun.__file__).parent / "builtin" / "text-stats"


def build_python_package(tool_id="echo", source=ECHO_SOURCE, **record):
    return {
        "spec.json": json.dumps({"tool_id": tool_id, **record}),
        "code/function.py": textwrap.dedent(source),
    }


def build_script_package(tool_id="script", body='printf %s "$1" > "$2"', **record):
    return {"spec.json": json.dumps({"tool_id": tool_id, **record}), "code/run": f"#!/bin/sh\n{body}\n"}


def build_api_spec(schema):
    return {"entrypoints": {"execute": {"input": schema}}}


def to_bytes(content):
    return content.encode() if isinstance(content, str) else content


def write_files(directory, files, mode=0o755):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(to_bytes(content))
        path.chmod(mode)
    return Path(directory)


def build_zip(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in files.items():
            # A fixed timestamp keeps the archive's hash, and any test ID derived from it, equal in all processes.
            archive.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, content, method)
    return buffer.getvalue()


def build_tar(files, compression=""):
    """Return a tar archive of `files`. A value is either the content or `(tar type, link target)`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
                archive.addfile(info)
            else:
                info.size = len(to_bytes(content))
                archive.addfile(info, io.BytesIO(to_bytes(content)))
    return buffer.getvalue()


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
