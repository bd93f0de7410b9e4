"""Serve tools to an MCP client, over stdio or streamable HTTP."""

import argparse
import asyncio
import os
import re
import secrets
import signal
import socket
from contextlib import suppress
from importlib.util import find_spec

from toolrun.cli.options import add_execution_options, add_source_options, create_executor
from toolrun.cli.output import print_stderr
from toolrun.errors import InvalidArguments, SetupError
from toolrun.executor import Executor
from toolrun.permissions.credentials import resolve_secret_values
from toolrun_runtimes.packages import is_url

_CODE_TOOL_NAME = "run_python"
_SHELL_TOOL_NAME = "run_shell"
_TOKEN_VARIABLE = "TOOLRUN_TOKEN"
_EXAMPLES = f"""\
examples:
  toolrun serve --tools my_tools.py --allow-read data/
  toolrun serve --only add,word_count --code --with numpy
  toolrun serve --workspace --with pandas
  toolrun serve --workspace . --shell
  {_TOKEN_VARIABLE}=... toolrun serve --http 8000
"""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun serve`."""
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "--only", action="extend", nargs="+", metavar="NAMES", help="serve only these tools (comma-separated)"
    )
    parser.add_argument(
        "--approve",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAMES",
        help="run these tools although they declare that a call needs approval (comma-separated)",
    )
    parser.add_argument(
        "--code", action="store_true", help=f"add the tool `{_CODE_TOOL_NAME}`, which runs the model's code"
    )
    parser.add_argument(
        "--workspace",
        nargs="?",
        const=True,
        metavar="DIR",
        help="like --code, but the code keeps its variables and files and can call the tools; it may change DIR",
    )
    parser.add_argument(
        "--shell", action="store_true", help=f"with --workspace, add the tool `{_SHELL_TOOL_NAME}`, which runs commands"
    )
    parser.add_argument(
        "--max-result-characters",
        type=int,
        metavar="COUNT",
        help="truncate the text of each result (default: only those of --workspace, at 100000)",
    )
    parser.add_argument(
        "--http",
        type=int,
        nargs="?",
        const=8000,
        metavar="PORT",
        help="serve HTTP on 127.0.0.1 instead of stdio (default port: 8000)",
    )
    parser.add_argument(
        "--no-token",
        action="store_true",
        help="disable HTTP authentication, so that any local process can call the tools",
    )
    add_source_options(parser)
    add_execution_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Run the MCP server until the client disconnects or the process is interrupted."""
    if find_spec("mcp") is None or find_spec("mcp_types") is None:
        raise SetupError(
            "To serve tools, install toolrun with its `mcp` extra, which provides version 2 of the MCP SDK."
        )
    # These modules import the MCP SDK, which is an optional dependency.
    from toolrun.integrations.mcp.progress import forward_progress
    from toolrun.integrations.mcp.served_workspace import ServedWorkspace
    from toolrun.integrations.mcp.server import ToolServer
    from toolrun.integrations.mcp.tool_catalog import EditWatcher, ToolCatalog

    _validate_options(options)
    # The SDK's read of stdin is uninterruptible, so let SIGINT kill the process. Workers always exit with their host.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    watcher = EditWatcher(_get_local_tool_paths(options))
    with create_executor(options, on_progress=forward_progress) as executor:
        # Otherwise only the model would see that every call fails. An MCP server's entry may have the value.
        if options.allow_secrets and not options.mcp_config:
            resolve_secret_values(executor.policy)
        if approved_names := _parse_tool_names(executor, options, options.approve):
            executor.approve_call = lambda name, arguments: name in approved_names
        _configure_shell_tool(executor, options)
        selected_names = None if options.only is None else _parse_tool_names(executor, options, options.only)
        catalog = ToolCatalog(executor, selected_names, watcher)
        code_flag, workspace = _get_code_flag(options), None
        if code_flag and _CODE_TOOL_NAME in catalog.exposed_tools:
            raise InvalidArguments(f"`{code_flag}` conflicts with your tool `{_CODE_TOOL_NAME}`. Rename that tool.")
        if options.workspace is not None:
            directory = None if options.workspace is True else options.workspace
            workspace = ServedWorkspace(executor.create_workspace(directory=directory), catalog, options.shell)
        code_tool_name = _CODE_TOOL_NAME if code_flag else None
        server = ToolServer(executor, catalog, code_tool_name, workspace, options.max_result_characters)
        if options.http is None:
            asyncio.run(server.serve_stdio())
        else:
            from toolrun.integrations.mcp.http_transport import serve_http

            with _create_listener(options.http) as listener:
                token = None if options.no_token else _get_or_generate_token()
                print_stderr(f"toolrun: serving at http://127.0.0.1:{listener.getsockname()[1]}/mcp")
                asyncio.run(serve_http(server, listener, token))
    return 0


def _validate_options(options: argparse.Namespace) -> None:
    if options.workspace is not None and options.code:
        raise InvalidArguments(f"`--code` and `--workspace` both add the tool `{_CODE_TOOL_NAME}`. Pass one of them.")
    if options.workspace is not None and options.http is not None:
        raise InvalidArguments(
            "`--workspace` needs stdio, because HTTP clients would share its variables and files. "
            "Remove `--http`, or use `--code`."
        )
    if options.shell and options.workspace is None:
        raise InvalidArguments("`--shell` runs commands in a workspace. Also pass `--workspace`.")
    if options.max_result_characters is not None and options.max_result_characters < 1:
        raise InvalidArguments(f"`--max-result-characters` must be positive, not {options.max_result_characters}.")


def _configure_shell_tool(executor: Executor, options: argparse.Namespace) -> None:
    """Treat `run_shell` in `--only` as `--shell`, unless it is a tool of the user."""
    is_named = _SHELL_TOOL_NAME in _split_tool_names(options.only or [])
    if options.workspace is not None and (is_named or options.shell):
        is_user_tool = any(tool.name == _SHELL_TOOL_NAME for tool in executor.list())
        if is_user_tool and options.shell:
            raise InvalidArguments(f"`--shell` conflicts with your tool `{_SHELL_TOOL_NAME}`. Rename that tool.")
        options.shell = not is_user_tool


def _split_tool_names(name_lists: list[str]) -> list[str]:
    return [name.strip() for name_list in name_lists for name in name_list.split(",") if name.strip()]


def _get_code_flag(options: argparse.Namespace) -> str | None:
    """Return the flag that adds the code tool, if any."""
    return "--code" if options.code else None if options.workspace is None else "--workspace"


def _parse_tool_names(executor: Executor, options: argparse.Namespace, name_lists: list[str]) -> list[str]:
    is_added = {_CODE_TOOL_NAME: _get_code_flag(options), _SHELL_TOOL_NAME: options.shell}
    names = [name for name in _split_tool_names(name_lists) if not is_added.get(name)]
    for name in names:
        # An unknown name is fatal. A `SetupError` is not, because the file can be fixed while the server runs.
        with suppress(SetupError):
            executor.resolver.find_tool(name)
    return names


def _get_local_tool_paths(options: argparse.Namespace) -> list[str]:
    paths = [os.path.abspath(os.path.expanduser(path)) for path in options.tools or () if not is_url(path)]
    if missing_paths := [path for path in paths if not os.path.exists(path)]:
        raise InvalidArguments(f"{missing_paths[0]} does not exist. Pass an absolute path to `--tools`.")
    return paths if options.tools else [os.path.abspath(name) for name in ("tools", "tools.py")]


def _create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InvalidArguments(
            f"Cannot listen on port {port}: {error}. Pass another port to `--http`, or 0 for any free port."
        ) from None


def _get_or_generate_token() -> str:
    if not (token := os.environ.get(_TOKEN_VARIABLE, "").strip()):
        token = secrets.token_urlsafe()
        print_stderr(f"toolrun: the bearer token is {token} (set {_TOKEN_VARIABLE} to choose one)")
    if not re.fullmatch("[!-~]+", token):
        raise InvalidArguments(
            f"{_TOKEN_VARIABLE} is sent in an HTTP header, so it must be printable ASCII without spaces."
        )
    return token
