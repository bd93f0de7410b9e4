"""Load specs, which specify the tools that a worker loads. There is one struct per loader in `loaders`."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

# The name of the only tool of an `InlineCodeSpec` or a `WorkspaceSpec`.
CODE_TOOL_NAME = "run_code"
# The field of a package's record that holds its secrets.
CREDENTIALS_FIELD = "default_tool_usage_credentials"
# The fields of a package's record that hold its settings. They may contain copies of the secrets.
SETTINGS_FIELDS = ("tool_parameters", "tool_data", "tool_settings")
# An input field that every package accepts without declaring it: the model to use, with an API key.
MODEL_INPUT_FIELD = "tool_model"


class ToolLocator(Struct, frozen=True):
    """The location of one tool in a Python module."""

    # None for a host function, which is taken from `ModulesSpec.pickled_functions`.
    module: str | None
    # A dotted attribute path, or an empty string for the module itself.
    attribute: str
    # Optional steps from that attribute to the tool: `[item_key]`, then `.lookup(lookup_name)`, then `.<method>`.
    item_key: int | str | None = None
    method: str | None = None
    lookup_name: str | None = None
    # If the tool is a wrapper object of an unknown library, the name of the function that it holds.
    wrapped_name: str | None = None
    # Metadata that was declared separately from the function, so the worker cannot get it by introspection.
    description: str | None = None
    schema: dict[str, Any] | None = None


class PackageListing(Struct, frozen=True):
    """The entries of a project package's directory that are modules or subpackages."""

    entry_names: tuple[str, ...]
    # Whether the directory has no other files.
    is_complete: bool


class ModulesSpec(Struct, tag=True, frozen=True):
    """Tools in Python source files or installed modules, and registered host functions."""

    tool_locators: dict[str, ToolLocator]
    # Maps the dotted name of each project module to the path of its file.
    module_paths: dict[str, str]
    # Maps each project package to its directory. A package without `__init__.py` has no entry in `module_paths`.
    package_directories: dict[str, str] = {}
    # Maps each alternative import name of a project module to its canonical name.
    aliases: dict[str, str] = {}
    # The aliases that apply only if no library has the same name.
    fallback_aliases: tuple[str, ...] = ()
    # Maps each module that the worker must not import to the message of its `ImportError`.
    blocked_modules: dict[str, str] = {}
    uses_host_packages: bool = False
    # As in `PackageSignature`. It is empty if none of these tools can declare a schema.
    validator_directory: str = ""
    # A pickled dict of host functions by name. Pickles are sent only from the host to a worker, never back.
    pickled_functions: bytes = b""
    # The content of each of `module_paths` as the host analyzed it, so that an edit does not reach later replicas.
    module_sources: dict[str, bytes] = {}
    # The listing of each project package whose modules the tools list.
    package_listings: dict[str, PackageListing] = {}
    # Maps the name of a `.dist-info` directory of the tools' own project to the text of each of its files.
    distributions: dict[str, dict[str, str]] = {}

    def get_readable_paths(self) -> tuple[str, ...]:
        """Return the paths that a worker must be able to read to load these tools."""
        return tuple(filter(None, dict.fromkeys([*self.module_paths.values(), self.validator_directory])))


class PackageSignature(Struct, frozen=True):
    """The description and input schemas from a package's record."""

    description: str
    input_schema: dict[str, Any]
    command_schemas: dict[str, dict[str, Any]]
    # The directory of the host's `jsonschema_rs` package, so that the tool's venv does not have to contain it.
    validator_directory: str


class PythonPackageSpec(Struct, tag=True, frozen=True):
    """A package whose `function.py` defines `AgentSpaceV1Tool`."""

    name: str
    code_directory: str
    record: dict[str, Any]
    signature: PackageSignature


class BinaryPackageSpec(Struct, tag=True, frozen=True):
    """A package that is run as `<binary> '<json>' <output file>`."""

    name: str
    binary_path: str
    record: dict[str, Any]
    signature: PackageSignature


class BuildCommandSpec(Struct, tag=True, frozen=True):
    """A worker that runs toolrun's build commands, which process untrusted files."""


class ScriptContext(Struct, frozen=True):
    """The arguments and the location of code that runs as a script."""

    argv: tuple[bytes, ...]
    # The real path of the script and the modules that it imports from its directory, if it is a regular file.
    path: str = ""
    modules: ModulesSpec | None = None


class InlineCodeSpec(Struct, tag=True, frozen=True):
    """A single tool that executes the source code passed to each call."""

    # Items of `find_leading_imports`, which the worker imports before its first call.
    imports: tuple[str, ...] = ()
    script: ScriptContext | None = None


class WorkspaceSpec(Struct, tag=True, frozen=True):
    """Like `InlineCodeSpec`, for an interpreter that keeps its variables and can be interrupted."""

    imports: tuple[str, ...] = ()


class CommandSpec(Struct, tag=True, frozen=True):
    """A single tool that runs one program. `program_argv` replaces the first `replaced_count` items of each `argv`."""

    program_argv: tuple[bytes, ...]
    replaced_count: int


class StreamingCommandSpec(Struct, tag=True, frozen=True):
    """Like `command`, for one call whose stdio and signals come from the handshake socket."""

    command: CommandSpec
    # The worker's end of that socket. The worker sets it.
    socket_fd: int = -1


class McpServerSpec(Struct, tag=True, frozen=True):
    """The tools of an MCP server. In `argv` and `env`, a name between two NUL characters is that of a secret."""

    name: str
    argv: tuple[str, ...]
    # These two apply to the server's process, and not to the worker.
    env: dict[str, str]
    cwd: str | None
    start_timeout_seconds: float
    # As in `PackageSignature`.
    validator_directory: str
    # The top-level packages, modules and `.dist-info` directories of the MCP SDK and its dependencies.
    sdk_paths: tuple[str, ...] = ()


LoadSpec = (
    ModulesSpec
    | PythonPackageSpec
    | BinaryPackageSpec
    | BuildCommandSpec
    | InlineCodeSpec
    | WorkspaceSpec
    | CommandSpec
    | McpServerSpec
    | StreamingCommandSpec
)
