"""The interface that each runtime implements.

    ToolDefinition --get_group()--> ToolGroup --build_launch_spec()--> LaunchSpec

A runtime subclasses `ToolDefinition` and `ToolGroup`. Each step is more expensive than the previous one and runs only
on demand: listing tools needs only their definitions. No step runs a tool's code in the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, override

from msgspec import Struct

from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions
from toolrun_worker.protocol.declarations import ToolDeclaration

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.signatures import StaticSignature

MAX_REPLICA_LIMIT = 8


class ExportedCode(Struct, frozen=True):
    """The files to copy to another machine, and the function that builds a `LaunchSpec` for the copy.

    Attributes:
        build_launch_spec: Runs on the other machine, so it must be picklable. Its first argument is the root
            directory under which each of `file_paths` and `directory_paths` has been recreated.
        file_paths: The real paths of regular files.
        directory_paths: Directories to copy recursively, without following symlinks.
    """

    build_launch_spec: Callable[[str, SetupOptions], LaunchSpec]
    file_paths: tuple[str, ...] = ()
    directory_paths: tuple[str, ...] = ()


class ToolGroup(ABC):
    """The tools that share a worker.

    Attributes:
        key: Equal for groups that may use the same worker, and different if their code differs.
        tool_names: The names of the tools in the group.
        state_descriptions: A phrase for each item of state that the tools keep between calls, such as
            "the variable `notes`". With a `proof_failure`, they may also keep other state.
        location: The file, directory or URL that identifies the group's persistent `HOME`.
        accepts_parameters: Whether `build_launch_spec` uses `SetupOptions.parameters`. If not, the host rejects them.
        replica_limit: How many workers may run the group at once, unless the policy says otherwise:
            `MAX_REPLICA_LIMIT` if it is proved stateless, the number that its file requests, or else 1.
        proof_failure: Why the proof of statelessness failed, such as "tools.py, line 3: uses `open`". None if it
            succeeded, or if the runtime has no proof.
        unsplit_group: The stateful group from which different grants or limits split this one, or None. The parts of
            one group have its `location`, and must not run calls at the same time.
    """

    key: str
    tool_names: tuple[str, ...]
    state_descriptions: tuple[str, ...]
    location: str
    accepts_parameters: bool = False
    replica_limit: int = 1
    proof_failure: str | None = None
    unsplit_group: ToolGroup | None = None

    @abstractmethod
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        """Prepare the group's environment, and install any missing requirements.

        Args:
            options: The user's interpreter, venv and installation settings.

        Returns:
            The specification of a worker that serves every tool in `tool_names`.

        Raises:
            SetupFailure: The code cannot be read, no interpreter is suitable, or the installation is denied, fails or
                times out.
        """

    @abstractmethod
    def compute_content_hash(self) -> str:
        """Hash the code and the declared requirements that a worker would receive.

        Returns:
            A hexadecimal SHA-256 digest, or an empty string for a group that has no code of its own.

        Raises:
            SetupFailure: The code or its requirement declarations cannot be read.
        """

    def compute_grant_hash(self) -> str:
        """Hash the current code for a stored grant. A change to the hash's inputs invalidates existing grants.

        Returns:
            The digest to store with a grant and to compare before applying one. By default, the content hash.

        Raises:
            SetupFailure: The code or its requirement declarations cannot be read.
        """
        return self.compute_content_hash()

    def get_tool_scope_groups(self) -> list[ToolGroup]:
        """List the groups that the tools form under `scope="tool"`. A stored grant covers one of these."""
        return [self]

    def split_by_key(self, get_key: Callable[[ToolGroup], Hashable]) -> list[ToolGroup]:
        """Divide the tools among workers with different sandboxes.

        Args:
            get_key: Returns equal values for the items of `get_tool_scope_groups` that may share a worker, and None
                for one to omit.

        Returns:
            Groups in each of which all keys are equal.
        """
        return [self]

    def get_tool_locations(self) -> dict[str, str]:
        """Map each tool to the location that identifies its `HOME` when it shares no worker."""
        return {name: group.location for group in self.get_tool_scope_groups() for name in group.tool_names}

    def select_tools(self, tool_names: Collection[str]) -> ToolGroup:
        """Return a group of only `tool_names`, which are all tools of some of the `get_tool_locations`."""
        return self.split_by_key(lambda group: group.tool_names[0] in tool_names or None)[0]

    def mark_as_part_of(self, unsplit_group: ToolGroup) -> ToolGroup:
        """Record that this new group is one result of `unsplit_group.split_by_key`, and return it."""
        if unsplit_group.proof_failure:
            self.unsplit_group, self.location = unsplit_group, unsplit_group.location
            self.key += f":{unsplit_group.key}"
        return self

    def is_outdated(self) -> bool:
        """Return whether the code was edited after the group was created."""
        return False

    def pin_for_replicas(self) -> ToolGroup:
        """Return an equivalent group whose workers all load the same code. By default, that is true of this one."""
        return self

    def release_snapshot(self) -> None:  # noqa: B027
        """Discard any copy of the host's objects that was kept for replicas. Called while the group has no worker."""

    def record_tool_summaries(self, summaries: Mapping[str, str]) -> None:  # noqa: B027
        """Take note of the untrusted names and descriptions of the tools that a worker has loaded, if it sent any."""

    def get_fallback_groups(self) -> list[ToolGroup]:
        """List the alternatives to use if a stored grant does not match this group's grant hash.

        Returns:
            Groups with the same tools and a subset of the code. The host uses one only if a grant matches its hash.
        """
        return []

    def pin_code(self, grant_hash: str) -> ToolGroup | None:
        """Protect the code against modification after the host has matched it to a stored grant.

        Args:
            grant_hash: The result of `compute_grant_hash` that the grant was stored for.

        Returns:
            An equivalent group that uses a private copy of the code. None if a worker reads all of the code at
            startup, in which case the host verifies the hash again after startup.

        Raises:
            SetupFailure: The code cannot be copied, or the copy does not match `grant_hash`.
        """
        return None

    def read_host_declaration(self, tool_name: str) -> ToolDeclaration | None:
        """Read the declaration of one tool that its worker cannot see, such as one in an object of the host process.

        Args:
            tool_name: An item of `tool_names`.

        Returns:
            The declaration, or None if the worker sees all of it.
        """
        return None

    def get_tool_policy(self, tool_name: str) -> Any:
        """Look up the policy that is attached to one tool of the group.

        Args:
            tool_name: An item of `tool_names`.

        Returns:
            The `ToolDefinition.policy` of that tool: a `Policy` or None.
        """
        return None

    def get_requirement_strings(self) -> list[str]:
        """Read the requirements that the code declares, without installing them.

        Returns:
            PEP 508 strings or URLs.

        Raises:
            SetupFailure: A declaration is unreadable or invalid.
        """
        return []

    def export_code(self) -> ExportedCode:
        """Describe how to run this group on another machine, without installing anything.

        Returns:
            The paths to copy, and the function that builds a `LaunchSpec` for the copy.

        Raises:
            SetupFailure: The runtime does not support export (the default), or the code cannot be read.
        """
        raise SetupFailure("its runtime does not support code export, so it cannot be sent to a cluster")


class ToolDefinition(ABC):
    """One named tool, described without running any of its code.

    Attributes:
        name: The name that callers use.
        description: The tool's documentation.
        source: The category of its origin: "local", "registered", "builtin" or "external".
        is_from_cwd: Whether it comes from a `./tools.py` or `./tools/` that the user did not specify explicitly.
        policy: The `Policy` that the user passed to a registered `Tool`, or None.
        class_name: For a class-based tool, the name of the class or of its instance. Otherwise None.
        tags: Additional search keywords.
        server_name: For an MCP server and its tools, the name under which they have their policy and stored grants.
    """

    name: str
    description: str
    source: str
    is_from_cwd: bool = False
    policy: Any = None
    class_name: str | None = None
    tags: tuple[str, ...] = ()
    server_name: str | None = None

    @abstractmethod
    def get_group(self, group_by_file: bool) -> ToolGroup:
        """Determine which tools must share a worker with this one. This may analyze or download code.

        Args:
            group_by_file: Whether to include the other tools of the same file even if they share no state
                (`Policy(scope="file")`). A runtime that has one tool for each file ignores it.

        Returns:
            The group that contains this tool and every tool that shares state with it.

        Raises:
            SetupFailure: The code cannot be read, downloaded or analyzed.
        """

    def get_summary(self) -> str:
        """Return the first line of `description`."""
        return self.description.partition("\n")[0]

    def get_signature(self) -> StaticSignature | None:
        """Return the tool's signature, or None if it cannot be determined without running the tool's code."""
        return None

    def get_declared_schema(self) -> Mapping[str, Any] | None:
        """Return the JSON Schema of the input if the tool declares one instead of a Python signature, else None."""
        return None

    def get_source_path(self) -> str | None:
        """Return the path of the source file that exposes the tool, or None if it was not found by scanning one."""
        return None

    def get_requested_permissions(self) -> object:
        """Read the permissions that the tool requests. A request grants nothing.

        Returns:
            The declared table, or an empty one. It is untrusted and unvalidated, so it may have any type.

        Raises:
            SetupFailure: The declaration cannot be read or parsed.
        """
        return {}


class BuiltinTool(ToolDefinition, ToolGroup):
    """A stateless tool that is its own group and has no files, because each call contains the code or the command."""

    source = "builtin"
    state_descriptions = ()
    replica_limit = MAX_REPLICA_LIMIT

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self

    @override
    def compute_content_hash(self) -> str:
        return ""

    @override
    def export_code(self) -> ExportedCode:
        return ExportedCode(partial(_build_exported_launch_spec, self))


def _build_exported_launch_spec(tool: BuiltinTool, root_directory: str, options: SetupOptions) -> LaunchSpec:
    return tool.build_launch_spec(options)
