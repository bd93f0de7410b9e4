"""Asks the host to cache the bytecode of the venv's modules that this worker has to compile.

A worker cannot write to its venv, and other tools use that venv too. So it sends only paths, and the host has the
sources compiled again in a sandbox that runs no tool code. An import that finds bytecode bypasses this module.
"""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from toolrun_worker.protocol.messages import MAX_TARGET_BYTES, BytecodeRequest, Venv
from toolrun_worker.server.connection import HostConnection


class BytecodeRequester:
    """Sends a `BytecodeRequest` on `connection` whenever the bytecode in `venv` may be incomplete."""

    def __init__(self, connection: HostConnection, venv: Venv) -> None:
        self._connection = connection
        self._venv = venv
        self._has_requested_whole_venv = False

    def patch_source_loader(self) -> None:
        """Request each module of the venv that is imported from its source."""
        compile_source = SourceFileLoader.source_to_code
        path_prefix = f"{self._venv.site_packages[0]}/"

        def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            # The request comes first, so that both compilations run in parallel.
            if type(path) is str and path.startswith(path_prefix):
                self._send_request(path.removeprefix(path_prefix))
            return compile_source(loader, data, path, *args, **kwargs)

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]

    def patch_subprocess(self, subprocess: Any) -> None:
        """Request the whole venv when one of its programs is started, because a subprocess cannot send requests."""
        start_process = subprocess.Popen._execute_child

        def _execute_child(process: Any, args: Any, *other_args: Any, **kwargs: Any) -> Any:
            if not self._has_requested_whole_venv and self._is_venv_command(args):
                self._has_requested_whole_venv = True
                self._send_request("")
            return start_process(process, args, *other_args, **kwargs)

        subprocess.Popen._execute_child = _execute_child

    def _is_venv_command(self, args: Any) -> bool:
        """Return whether the `args` of `Popen` start with the name of a program in the venv's `bin` directory."""
        # `Popen` reports invalid arguments itself.
        with suppress(TypeError, IndexError, OSError):
            program = os.fsdecode(args[0]) if isinstance(args, (list, tuple)) else os.fsdecode(args).split()[0]
            return os.path.basename(program) in os.listdir(f"{self._venv.prefix}/bin")
        return False

    def _send_request(self, relative_path: str) -> None:
        # The import must succeed even if the path is not valid UTF-8, or the host has disconnected.
        with suppress(OSError, UnicodeError):
            if len(relative_path) <= MAX_TARGET_BYTES:
                self._connection.send_response(BytecodeRequest(relative_path))
