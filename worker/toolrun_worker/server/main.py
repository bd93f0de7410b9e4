"""Loads the tools in a sandboxed worker and starts the request loop.

A worker is a fork of the fork server. This module makes it behave like an interpreter started in the tool's venv.
"""

from __future__ import annotations

# The wrappers in `signal` convert values to enums, which would trigger copy-on-write of their pages in each worker.
import _signal as signal  # type: ignore[import-not-found]
import importlib
import os
import sys
import time
from types import ModuleType
from typing import NoReturn

from toolrun_worker import denial_tracking, serialization
from toolrun_worker.attribution import CallContext, child_processes, current_call, running_request_ids, streams
from toolrun_worker.attribution.propagation import install_propagation_hooks
from toolrun_worker.denial_tracking import dns, environment, files, network
from toolrun_worker.import_hooks import register_post_import_hook
from toolrun_worker.loaders.project_modules import publish_project_modules
from toolrun_worker.paths import CA_BUNDLE_VARIABLE, DEVICE_PATHS
from toolrun_worker.protocol import load_specs
from toolrun_worker.protocol.control import FLUSH_FAILED_EXIT_CODE, PROXY_ADDRESS
from toolrun_worker.protocol.messages import NIL, START_REQUEST_ID, StartRequest, SuccessResponse, Venv
from toolrun_worker.sandbox.setup import LinuxSandbox
from toolrun_worker.server import broker_patch, fork_per_call, multiprocessing_patch, site_setup
from toolrun_worker.server.bytecode_requests import BytecodeRequester
from toolrun_worker.server.command_server import start_command_server
from toolrun_worker.server.connection import HostConnection
from toolrun_worker.server.exceptions import build_error_response
from toolrun_worker.server.finalization import finalize_tool
from toolrun_worker.server.fork_safety import ImportSideEffectDetector
from toolrun_worker.server.preloading import preload_imports
from toolrun_worker.server.request_loop import RequestLoop

# Each of these modules in `toolrun_worker.loaders` defines `load_tools(spec, max_output_bytes)`.
_LOADERS_BY_SPEC_TYPE: dict[type, str] = {
    load_specs.ModulesSpec: "python_modules",
    load_specs.PythonPackageSpec: "python_package",
    load_specs.BinaryPackageSpec: "binary",
    load_specs.BuildCommandSpec: "build_command",
    load_specs.InlineCodeSpec: "inline_code",
    load_specs.WorkspaceSpec: "workspace",
    load_specs.CommandSpec: "command",
    load_specs.McpServerSpec: "mcp_server",
    load_specs.StreamingCommandSpec: "streaming_command",
}


def preload_modules(runs_only_commands: bool) -> None:
    """Import the loaders and reset the interpreter's state. The fork server calls this, so workers share the result."""
    command_spec_types = (load_specs.StreamingCommandSpec, load_specs.BuildCommandSpec)
    for spec_type in command_spec_types if runs_only_commands else _LOADERS_BY_SPEC_TYPE:
        importlib.import_module(_get_loader_module_name(spec_type))
    broker_patch.patch_interruptible_functions()
    if not runs_only_commands:
        _warm_up_bytecode()
    streams.replace_standard_streams()
    install_propagation_hooks()
    os.environ.clear()
    site_setup.add_site_builtins()
    sys.argv[:] = [""]
    sys.modules["__main__"] = type(sys)("__main__")


def load_and_serve_tools(
    connection: HostConnection, start_request: StartRequest, sandbox: LinuxSandbox, handshake_fd: int | None
) -> NoReturn:
    """Load the tools, respond to `start_request`, and serve requests until the host disconnects. Then exit."""
    try:
        _start_attribution(start_request)
        _configure_interpreter(start_request, sandbox)
        if handshake_fd is not None and isinstance(start_request.load_spec, load_specs.WorkspaceSpec):
            start_command_server(handshake_fd, sandbox.dns_socket)
        side_effect_detector = (
            ImportSideEffectDetector(start_request.sandbox_config.scratch_directory)
            if start_request.fork_per_call and not start_request.sandbox_config.runs_commands
            else None
        )
        if start_request.venv:
            _activate_venv(start_request.venv, connection)
        tools = sys.modules[_get_loader_module_name(type(start_request.load_spec))].load_tools(
            start_request.load_spec, start_request.max_output_bytes
        )
        are_imports_reusable = preload_imports(start_request)
    except BaseException as error:
        connection.send_response(build_error_response(START_REQUEST_ID, error, "setup"))
        os._exit(1)
    streams.flush_output()
    should_fork = side_effect_detector is not None and side_effect_detector.is_fork_safe() and are_imports_reusable
    load_result = {
        "async_tool_names": [name for name, tool in tools.items() if tool.is_async],
        "is_reusable": side_effect_detector is None or should_fork,
        "tool_summaries": next((tool.get_tool_summaries() for tool in tools.values()), None),
    }
    connection.send_response(
        SuccessResponse(START_REQUEST_ID, denial_tracking.drain_denials(), NIL), serialization.encode_value(load_result)
    )
    running_request_ids.remove(START_REQUEST_ID)
    request_loop = RequestLoop(connection, tools, start_request.max_output_bytes)
    if start_request.sandbox_config.runs_commands and start_request.fork_per_call:
        assert handshake_fd is not None
        fork_per_call.run_command_loop(connection, request_loop, handshake_fd)
    if side_effect_detector and should_fork:
        assert handshake_fd is not None
        fork_per_call.run_fork_per_call_loop(connection, request_loop, side_effect_detector, handshake_fd)
    if start_request.fork_per_call:
        fork_per_call.serve_only_call(connection, request_loop)
    request_loop.run()
    os._exit(FLUSH_FAILED_EXIT_CODE if finalize_tool() else 0)


def _get_loader_module_name(spec_type: type) -> str:
    return f"toolrun_worker.loaders.{_LOADERS_BY_SPEC_TYPE[spec_type]}"


def _warm_up_bytecode() -> None:
    """Run a sample call repeatedly, so that CPython specializes the bytecode of the call path in the fork server.

    Specialization modifies code objects. In a worker, that would trigger copy-on-write of their pages.
    """
    from toolrun_worker.frameworks.unwrapping import create_loaded_tool

    for _ in range(10):
        function = eval("lambda text='': {text: 1}")
        function.__annotations__["text"] = str
        serialization.encode_value(
            create_loaded_tool(function, load_specs.ToolLocator(None, "")).call_tool(
                serialization.decode_value(serialization.encode_value({"text": ""}))
            )
        )


def _start_attribution(start_request: StartRequest) -> None:
    """Attribute the output from here on to `start_request`."""
    streams.connect_to_host(start_request.output_marker)
    current_call.set(CallContext(START_REQUEST_ID))
    running_request_ids.add(START_REQUEST_ID)
    # With `fork_per_call`, calls never overlap, and no child outlives its call.
    has_thread_headroom = start_request.sandbox_config.max_processes >= child_processes.MIN_PROCESS_LIMIT
    if has_thread_headroom and not start_request.fork_per_call:
        child_processes.enable_relay()


def _configure_interpreter(start_request: StartRequest, sandbox: LinuxSandbox) -> None:
    """Set the environment variables, and install the hooks for denial tracking and `multiprocessing`."""
    os.environb.update(start_request.env)
    if b"TZ" in start_request.env:
        time.tzset()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.dont_write_bytecode = True
    mode, config = sandbox.mode, start_request.sandbox_config
    if mode.network == "hosts":
        os.environ.update(_build_proxy_env(sandbox.has_broker))
        if sandbox.has_broker:
            broker_patch.patch_network_functions()
        if CA_BUNDLE_VARIABLE.encode() in start_request.env:
            _redirect_certifi(os.environ[CA_BUNDLE_VARIABLE])
    if mode.is_isolated:
        readable_paths, writable_paths = (
            [*sandbox.unhidden_paths, *config.readable_paths],
            [*config.writable_paths, config.scratch_directory, *DEVICE_PATHS],
        )
        files.install_file_hooks(sandbox, readable_paths, writable_paths, config.protection)
        broker_patch.patch_tracked_functions()
        environment.install_environment_hook()
        if sandbox.dns_socket and config.runs_commands:
            dns.install_query_handler(sandbox.dns_socket)
        elif mode.network == "none":
            network.install_network_hooks(has_network_namespace=mode.uses_namespaces)
        elif mode.network == "hosts":
            network.install_proxy_hooks()
        if not sandbox.can_use_unix_sockets(config.has_directory_grants):
            register_post_import_hook(
                "multiprocessing",
                lambda module: multiprocessing_patch.patch_multiprocessing(module, mode.uses_namespaces),
            )


def _build_proxy_env(has_broker: bool) -> dict[str, str]:
    proxy_url = "http://{}:{}".format(*PROXY_ADDRESS)
    proxy_env = {
        "http_proxy": proxy_url,
        "https_proxy": proxy_url,
        "no_proxy": "localhost,127.0.0.1,::1" if has_broker else "",
    }
    # These make libc send DNS queries over TCP, which the broker redirects, and disable search domains.
    resolver_env = {"RES_OPTIONS": "use-vc", "LOCALDOMAIN": "."}
    # Without this, Node's `fetch` and `http` ignore the proxy variables.
    node_env = {"NODE_USE_ENV_PROXY": "1"}
    return proxy_env | {name.upper(): value for name, value in proxy_env.items()} | resolver_env | node_env


def _redirect_certifi(bundle_path: str) -> None:
    """Make `certifi.where()` return `bundle_path`, because code that calls it ignores the CA variables."""

    def patch_core(core: ModuleType) -> None:
        def read_bundle() -> str:
            with open(bundle_path, encoding="ascii") as file:
                return file.read()

        vars(core).update(where=lambda: bundle_path, contents=read_bundle)

    register_post_import_hook("certifi.core", patch_core)


def _activate_venv(venv: Venv, connection: HostConnection) -> None:
    def get_import_path() -> list[str]:
        publish_project_modules()
        return sys.path

    def patch_subprocess(subprocess: ModuleType) -> None:
        site_setup.patch_subprocess(subprocess)
        if venv.caches_bytecode:
            BytecodeRequester(connection, venv).patch_subprocess(subprocess)

    if venv.caches_bytecode:
        BytecodeRequester(connection, venv).patch_source_loader()
    register_post_import_hook("subprocess", patch_subprocess)
    register_post_import_hook(
        "_interpreters", lambda module: site_setup.patch_interpreters(module, venv.site_packages, get_import_path)
    )
    site_setup.activate_venv(venv.prefix, venv.executable, venv.site_packages)
