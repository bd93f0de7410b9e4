"""Tools from callables that the host program registers.

A worker receives a pickled copy of each callable, and changes to its state are never copied back. Callables that can
reach the same mutable state form a tool scope group. A file scope group joins those that were defined in the same
module.
"""

import inspect
import itertools
import os
import sys
import threading
from annotationlib import Format
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, override

from toolrun_runtimes.base import MAX_REPLICA_LIMIT, ExportedCode, ToolDefinition, ToolGroup
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.graphs import find_connected_components
from toolrun_runtimes.host_functions.captured_state import CapturedState
from toolrun_runtimes.host_functions.function_proof import find_proof_failure
from toolrun_runtimes.host_functions.host_environment import build_host_launch_spec
from toolrun_runtimes.host_functions.serialization import (
    get_defining_module,
    serialize_functions,
)
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions
from toolrun_runtimes.source_files.signatures import StaticSignature
from toolrun_worker.frameworks import is_any_framework_imported
from toolrun_worker.frameworks.declarations import RegistrationIndex, merge_declarations
from toolrun_worker.protocol.declarations import ToolDeclaration
from toolrun_worker.protocol.load_specs import ToolLocator

_serial_numbers = itertools.count()


class HostFunction:
    """A registered callable and its metadata. The constructor raises `SetupFailure` if it cannot be pickled."""

    def __init__(
        self,
        name: str,
        callable: object,
        description: str | None = None,
        schema: dict[str, Any] | None = None,
        policy: object = None,
    ) -> None:
        _serialize_or_raise({name: callable})
        self.name = name
        self.callable = callable
        self.locator = ToolLocator(None, "", item_key=name, description=description, schema=schema)
        self.policy = policy
        self.serial_number = next(_serial_numbers)
        # The key of the stateful group in which the function was most recently launched.
        self.last_group_key: str | None = None
        # The `LaunchSpec` of each running group of which it is the first member, by the group's key.
        self.snapshots: dict[str, LaunchSpec] = {}
        # Its stateful file scope group, once that has been launched.
        self.launched_file_group: HostFunctionGroup | None = None


class HostFunctionRegistry:
    """Functions that may share a worker. Their groups are computed on the first `get_group` after an addition."""

    def __init__(self) -> None:
        self._tools: dict[str, HostFunctionTool] = {}
        self._groups: dict[tuple[HostFunction, bool], HostFunctionGroup] = {}
        self._lock = threading.Lock()

    def add_function(self, function: HostFunction) -> HostFunctionTool:
        """Register `function`, replacing any of the same name, and return its tool definition."""
        with self._lock:
            self._tools[function.name] = tool = HostFunctionTool(function, self)
            self._groups = {}
        return tool

    def remove_function(self, name: str) -> None:
        """Unregister `name`. The groups are not recomputed, so that the remaining functions keep their state."""
        with self._lock:
            self._tools.pop(name, None)

    def get_tool(self, name: str) -> HostFunctionTool | None:
        """Return the tool registered as `name`, or None."""
        return self._tools.get(name)

    def list_tools(self) -> list[HostFunctionTool]:
        """Return all registered tools."""
        with self._lock:
            return list(self._tools.values())

    def get_group(self, function: HostFunction, group_by_file: bool) -> ToolGroup:
        """Return the group of `function`, even if it has since been removed or replaced."""
        with self._lock:
            if (function, group_by_file) not in self._groups:
                functions = {tool.name: tool.function for tool in self._tools.values()} | {function.name: function}
                self._compute_groups(list(functions.values()))
            return self._groups[function, group_by_file]

    def _compute_groups(self, functions: list[HostFunction]) -> None:
        """Functions of one module share a worker, except that a stateful worker that has started gains no function."""
        self._groups, new_groups = {}, []
        for members, state_descriptions in group_by_state(functions):
            group = HostFunctionGroup(members, state_descriptions)
            self._groups.update({(member, False): group for member in members})
            file_group, *other_file_groups = {member.launched_file_group for member in members}
            if file_group and not other_file_groups:
                self._groups.update({(member, True): file_group for member in members})
            else:
                new_groups.append(group)
        for subgroups in find_connected_components(
            new_groups, lambda group: [get_defining_module(member.callable) for member in group.members]
        ):
            file_group = merge_groups(subgroups)
            modules = {get_defining_module(member.callable) for member in file_group.members}
            file_group.separated_peer_name = next(
                (
                    function.name
                    for function in functions
                    if function.launched_file_group and function not in file_group.members
                    if get_defining_module(function.callable) in modules
                ),
                None,
            )
            self._groups.update({(member, True): file_group for member in file_group.members})


class HostFunctionTool(ToolDefinition):
    """The tool definition of a function in a `HostFunctionRegistry`."""

    source = "registered"

    def __init__(self, function: HostFunction, registry: HostFunctionRegistry) -> None:
        self.name = function.name
        description = function.locator.description or getattr(function.callable, "description", None)
        self.description = description if isinstance(description, str) else inspect.getdoc(function.callable) or ""
        self.policy = function.policy
        self.class_name = function.callable.__name__ if isinstance(function.callable, type) else None
        self.function = function
        self._registry = registry

    @override
    def get_signature(self) -> StaticSignature | None:
        target: Any = self.function.callable
        if not inspect.isroutine(target):
            members = (getattr(target, name, None) for name in ("func", "_func", "_run", "run"))
            target = target if isinstance(target, partial) else next(filter(inspect.isroutine, members), target)
        # Evaluating annotations can raise any exception, so each attempt evaluates less than the previous one.
        attempts: tuple[dict[str, Any], ...] = ({"eval_str": True}, {}, {"annotation_format": Format.FORWARDREF})
        for options in attempts:
            with suppress(Exception):
                signature = inspect.signature(target, **options)
                parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
                return StaticSignature(signature.replace(parameters=parameters), inspect.iscoroutinefunction(target))
        return None

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self._registry.get_group(self.function, group_by_file)


class HostFunctionGroup(ToolGroup):
    """Registered functions that are pickled together and share a worker.

    Attributes:
        subgroups: The tool scope groups that it consists of.
        file_group: The file scope group that it is, or is a part of. None for a tool scope group.
        separated_peer_name: A function of the same module whose stateful worker started before this group existed.
    """

    def __init__(self, members: list[HostFunction], state_descriptions: tuple[str, ...]) -> None:
        self.members = members = sorted(members, key=lambda member: member.serial_number)
        self.subgroups = [self]
        self.file_group: HostFunctionGroup | None = None
        self.separated_peer_name: str | None = None
        self.tool_names = tuple(member.name for member in members)
        self.proof_failure = find_proof_failure(member.callable for member in members) or next(
            (f"a function uses {description}" for description in state_descriptions), None
        )
        self.state_descriptions = state_descriptions
        self.replica_limit = 1 if self.proof_failure else MAX_REPLICA_LIMIT
        self.key = f"functions:{[member.serial_number for member in members]}"
        module = sys.modules.get(get_defining_module(members[0].callable))
        self.location = f"{getattr(module, '__file__', None) or os.getcwd()}#{members[0].name}"

    @override
    def get_tool_policy(self, tool_name: str) -> Any:
        return self.members[self.tool_names.index(tool_name)].policy

    @override
    def read_host_declaration(self, tool_name: str) -> ToolDeclaration:
        # A toolset, an agent or a server refers to the function, but the function's pickle does not include it.
        function = self.members[self.tool_names.index(tool_name)].callable
        index = RegistrationIndex([get_defining_module(function), "__main__"] if is_any_framework_imported() else [])
        return merge_declarations(index.find_unchecked_registrations(function, tool_name))

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        # The host may modify the objects that the functions reference, so replicas get the first worker's copy.
        snapshots = self.members[0].snapshots
        return snapshots.get(self.key) or snapshots.setdefault(self.key, self._pickle_into_launch_spec())

    @override
    def release_snapshot(self) -> None:
        self.members[0].snapshots.pop(self.key, None)

    @override
    def get_tool_scope_groups(self) -> list[ToolGroup]:
        return [*self.subgroups]

    @override
    def split_by_key(self, get_key: Callable[[ToolGroup], Hashable]) -> list[ToolGroup]:
        keys = {group: key for group in self.subgroups if (key := get_key(group)) is not None}
        partition = find_connected_components(list(keys), lambda group: [keys[group]])
        if partition == [self.subgroups]:
            return [self]
        parts = [merge_groups(subgroups, self) for subgroups in partition]
        return [part.mark_as_part_of(self) if len(parts) > 1 else part for part in parts]

    @override
    def compute_content_hash(self) -> str:
        return sha256(_serialize_or_raise({member.name: member.callable for member in self.members})[0]).hexdigest()

    @override
    def export_code(self) -> ExportedCode:
        # Imported on demand, because only a cluster needs this module.
        from toolrun_runtimes.host_functions.code_export import export_host_modules

        return export_host_modules(self._pickle_into_launch_spec())

    def _pickle_into_launch_spec(self) -> LaunchSpec:
        pickled_functions, imports = _serialize_or_raise({member.name: member.callable for member in self.members})
        for group in self.subgroups:
            if group.state_descriptions:
                _record_group_launch(group)
        if self.file_group and self.proof_failure and (peer_name := self.file_group.separated_peer_name):
            self.file_group.separated_peer_name = None
            log_warning(
                f"`{self.tool_names[0]}` was registered after the worker of `{peer_name}` started, so it runs in a "
                "separate worker and does not share in-memory state, such as that of a library. To give them one "
                "worker, register both before calling either."
            )
        for member in self.file_group.members if self.file_group and self.proof_failure else ():
            member.launched_file_group = self.file_group
        return build_host_launch_spec(
            {member.name: member.locator for member in self.members}, imports, pickled_functions
        )


def group_by_state(functions: list[HostFunction]) -> list[tuple[list[HostFunction], tuple[str, ...]]]:
    """Partition `functions` by shared state. Return the members and the state descriptions of each group."""
    captured_states = {function: CapturedState(function.callable) for function in functions}
    descriptions = {
        key: description for state in captured_states.values() for key, description in state.state_descriptions.items()
    }
    state_keys = {
        function: [*state.state_descriptions, *(key for key in state.referenced_variables if key in descriptions)]
        for function, state in captured_states.items()
    }
    return [
        (members, tuple(sorted({descriptions[key] for member in members for key in state_keys[member]})))
        for members in find_connected_components(functions, state_keys.__getitem__)
    ]


def merge_groups(subgroups: list[HostFunctionGroup], file_group: HostFunctionGroup | None = None) -> HostFunctionGroup:
    """Return the union of the tool scope groups `subgroups`: a new file scope group, or a part of `file_group`."""
    descriptions = {item for group in subgroups for item in group.state_descriptions}
    group = HostFunctionGroup([member for group in subgroups for member in group.members], tuple(sorted(descriptions)))
    group.subgroups, group.file_group = subgroups, file_group or group
    return group


def _record_group_launch(group: HostFunctionGroup) -> None:
    """Update each member's `last_group_key`, and warn about members whose state is in another group's worker."""
    if regrouped_names := [member.name for member in group.members if member.last_group_key not in (None, group.key)]:
        log_warning(
            f"The state of {', '.join(map(repr, regrouped_names))} is not carried over to the new worker of "
            f"{', '.join(map(repr, group.tool_names))}: register functions that share state before calling any of them"
        )
    for member in group.members:
        member.last_group_key = group.key


def _serialize_or_raise(functions: dict[str, object]) -> tuple[bytes, set[str]]:
    """Call `serialize_functions`, and convert any exception to `SetupFailure`."""
    try:
        return serialize_functions(functions)
    except Exception as error:
        raise SetupFailure(
            f"{', '.join(map(repr, functions))} cannot be sent to a worker: {error}. "
            "Create locks, connections and open files inside the function, or move the function to a tools.py file"
        ) from None
