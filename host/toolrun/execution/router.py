"""`ToolRouter`: maps each tool name or alias to a `ToolHandle`, and keeps that map consistent with the resolver.

Modules that only `run_code`, `run_command` or `isolate=False` needs are imported on first use.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from toolrun.errors import InvalidArguments, InvalidPolicy, ToolrunError
from toolrun.execution.backend import ExecutionBackend
from toolrun.execution.binding import ToolBinding
from toolrun.execution.group_selection import GroupSelector, remove_timeouts
from toolrun.execution.interfaces import ToolHandle, ToolPool
from toolrun.execution.launcher import ExecutorSettings, build_setup_error
from toolrun.policy import inherit_denied_paths
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME

if TYPE_CHECKING:
    from toolrun.mcp_servers.source import McpSource
    from toolrun.policy import Policy
    from toolrun.resolver.tool_resolver import ToolResolver
    from toolrun_runtimes.base import ToolDefinition
    from toolrun_runtimes.inline_code import InlineCodeTool

# Starts the keys of the handles that the resolver does not provide. No tool name contains a NUL character.
_BUILTIN_KEY_PREFIX = "\0"
_INLINE_CODE_KEY = f"{_BUILTIN_KEY_PREFIX}{CODE_TOOL_NAME}"
# Each program keeps one idle worker.
_MAX_PROGRAM_COUNT = 16


class ToolRouter:
    """The handles of one executor.

    Attributes:
        handles: The handle for each name that has been used. It may be read without a lock.
        settings: The arguments of the executor.
        generation: The resolver generation for which `handles` is valid.
    """

    def __init__(self, resolver: ToolResolver, settings: ExecutorSettings, backend: ExecutionBackend[Any]) -> None:
        self.backend = backend
        self.handles: dict[str, ToolHandle] = {}
        self.generation = resolver.generation
        self._registry = backend.registry
        self._resolver = resolver
        self.settings = settings
        self._group_selector = GroupSelector(settings, backend.config_directory)
        # The tool name and parameters for each name that was passed to `add_tool`.
        self._added_tools: dict[str, tuple[str, Mapping[str, Any] | None]] = {}
        # The keys of the handles of `run_command`, as an ordered set. The most recently used is last.
        self._command_keys: dict[str, None] = {}

    @property
    def inline_code_handle(self) -> ToolHandle:
        """The handle that `run_code` uses."""
        return self.handles.get(_INLINE_CODE_KEY) or self.get_inline_code_handle(0)

    def get_inline_code_handle(self, depth: int) -> ToolHandle:
        """Return a handle for `run_code`. Handles with a different `depth` share no worker."""
        key = f"{_INLINE_CODE_KEY}{depth or ''}"
        if handle := self.handles.get(key):
            return handle
        from toolrun.execution.code_templates import CodeTemplateHandle
        from toolrun_runtimes.inline_code import InlineCodeTool

        def create_handle(imports: tuple[str, ...]) -> ToolHandle:
            return self.create_code_handle(InlineCodeTool(imports), key)

        handle = create_handle(())
        policy = handle.binding.policy
        # Each template has its own pool, so together they would exceed `workers`.
        if policy.isolate and not policy.workers:
            handle = CodeTemplateHandle(handle, create_handle, self.backend)
        return self.handles.setdefault(key, handle)

    def create_code_handle(self, tool: InlineCodeTool, key: str = _INLINE_CODE_KEY) -> ToolHandle:
        """Return a handle that runs `tool` under the policy of `run_code`. Different values of `key` share no pool."""
        policy = replace(self.settings.policies.get(CODE_TOOL_NAME) or self.settings.policy, scope="call")
        return self.attach_pool(ToolBinding(CODE_TOOL_NAME, tool, tool, policy), alias=key, parameters=None)

    def get_command_handle(self, argv: list[str]) -> ToolHandle:
        """Return the handle that runs `argv`. Beyond `_MAX_PROGRAM_COUNT`, the least recently used one is removed."""
        from toolrun.execution.commands import CommandBinding
        from toolrun_runtimes.commands import CommandTool

        tool = CommandTool(argv, self.settings.cwd)
        key = f"{_BUILTIN_KEY_PREFIX}{tool.key}"
        with self._registry.routing_lock:
            self._command_keys[key] = self._command_keys.pop(key, None)
            if len(self._command_keys) > _MAX_PROGRAM_COUNT:
                del self._command_keys[oldest_key := next(iter(self._command_keys))]
                if oldest_handle := self.handles.pop(oldest_key, None):
                    self._registry.drain_pools({oldest_handle.pool})
            # A worker's mounts keep referring to the files of a program that has been replaced.
            if key in self.handles and self.handles[key].binding.tool_group.is_outdated():
                self._registry.drain_pools({self.handles.pop(key).pool})
            if key not in self.handles:
                policy = replace(self.settings.policies.get(tool.name) or self.settings.policy, scope="call")
                # With a new alias, a pool that is still draining does not return to service.
                alias = f"{key}:{id(tool)}"
                self.handles[key] = self.attach_pool(CommandBinding(tool.name, tool, tool, policy), alias, None)
            return self.handles[key]

    def resolve_handle(self, name: str) -> ToolHandle:
        """Return the handle for `name`, and create it on first use. Starts no worker for the tool."""
        self._registry.require_open(name)
        if not (self.settings.python or self.settings.venv):
            self.backend.prestart_fork_server()
        handle = self._find_or_create_handle(name)
        if handle.pool.is_running or self.is_handle_current(handle):
            return handle
        self._schedule_refresh(handle)
        return self._find_or_create_handle(name)

    def _find_or_create_handle(self, name: str) -> ToolHandle:
        while True:
            self._sync_with_resolver()
            handles = self.handles
            if handle := handles.get(name):
                return handle
            handle = self._create_handle(name, *self._get_target(name))
            # Resolution can be slow and holds no lock. Retry if the resolver changed in the meantime.
            with self._registry.routing_lock:
                if handles is self.handles:
                    return handles.setdefault(name, handle)

    def is_handle_current(self, handle: ToolHandle) -> bool:
        """Return whether `handle`, which has no worker, still matches the tool's code and the stored grants."""
        binding = handle.binding
        binding.tool_group.release_snapshot()
        store_version = self._group_selector.read_grant_store_version()
        return binding.grant_store_version == store_version and not binding.tool_group.is_outdated()

    def add_tool(self, name: str, tool_name: str, parameters: Mapping[str, Any] | None) -> ToolHandle:
        """Map `name` to `tool_name` with `parameters`. If that changes the mapping, the previous pool is drained."""
        with self._registry.routing_lock:
            old_handle = self.handles.get(name)
            is_running = old_handle and old_handle.binding.tool_name == tool_name and old_handle.pool.is_running
            if is_running and parameters is None:
                return self.resolve_handle(name)
            if self._get_target(name) != (tool_name, parameters):
                self.handles[name] = self._create_handle(name, tool_name, parameters)
                self._added_tools[name] = tool_name, parameters
                self._drain_unused_pools([old_handle.pool] if old_handle else [])
            return self.resolve_handle(name)

    def _get_target(self, name: str) -> tuple[str, Mapping[str, Any] | None]:
        return self._added_tools.get(name, (name, None))

    def _schedule_refresh(self, handle: ToolHandle) -> None:
        """Make the next lookup replace `handle`, so that its first worker has the current code and stored grants."""
        running_pools = {other.pool: other.binding for other in self.handles.copy().values() if other.pool.is_running}
        # Invalidation restarts every edited tool. Only the caller may discard a tool's state in that way.
        if handle.binding.tool_group.is_outdated() and not any(
            pool.state_names and binding.tool_group.is_outdated() for pool, binding in running_pools.items()
        ):
            self._resolver.invalidate(handle.binding.tool_name)
        else:
            self.generation = -1

    def _sync_with_resolver(self) -> None:
        """Resolve all names again if the resolver changed. A tool with unchanged code keeps its pool and state."""
        if self.generation == self._resolver.generation:
            return
        with self._registry.routing_lock:
            generation, old_handles = self._resolver.generation, self.handles.copy()
            if self.generation == generation:
                return
            self._group_selector.clear_cache()
            handles = {key: old_handles.pop(key) for key in list(old_handles) if key.startswith(_BUILTIN_KEY_PREFIX)}
            for name in old_handles:
                # The next call of that name resolves it again and raises the error.
                with suppress(ToolrunError):
                    handles[name] = self._create_handle(name, *self._get_target(name))
            self.handles, self.generation = handles, generation
            self._drain_unused_pools([handle.pool for handle in old_handles.values()])

    def _drain_unused_pools(self, pools: list[ToolPool]) -> None:
        self._registry.drain_pools(set(pools).difference(handle.pool for handle in self.handles.copy().values()))

    def _create_handle(self, name: str, tool_name: str, parameters: Mapping[str, Any] | None) -> ToolHandle:
        selector, alias = self._group_selector, name if name != tool_name else None
        store_version = selector.read_grant_store_version()
        try:
            definition = self._resolver.find_tool(tool_name)
            if definition.server_name and (mcp_source := self._resolver.mcp_source):
                policy = self._select_server_policy(mcp_source, definition, alias)
            else:
                policy = selector.select_policy(definition.name, definition.policy)
                policy = inherit_denied_paths(self.settings.policies.get(name) or policy, policy)
            tool_group = whole_group = definition.get_group(group_by_file=alias is None and policy.scope == "file")
            if alias is None and policy.scope != "call" and not definition.server_name:
                running_bindings = (handle.binding for handle in self.handles.copy().values() if handle.pool.is_running)
                tool_group = selector.select_group(definition, whole_group, policy, running_bindings)
            if policy.scope != "call" and (policy.workers or 1) > 1:
                tool_group = tool_group.pin_for_replicas()
            binding = ToolBinding(name, definition, tool_group, policy)
            binding.alias, binding.grant_store_version = alias, store_version
            if alias is None and policy.scope == "file":
                binding.file_group_key = whole_group.key
        except (SetupFailure, OSError) as error:
            raise build_setup_error(name, error) from None
        if parameters and not tool_group.accepts_parameters:
            message = f"`{tool_name}` takes no parameters, because it is not a package. Pass arguments in each call."
            raise InvalidArguments(message, tool=name)
        if not policy.isolate:
            from toolrun.permissions.unsandboxed_opt_in import require_unsandboxed_opt_in

            require_unsandboxed_opt_in(definition)
        return self.attach_pool(binding, alias, parameters)

    def _select_server_policy(self, source: McpSource, definition: ToolDefinition, alias: str | None) -> Policy:
        policies = self.settings.policies
        server_policy = source.select_policy(definition, policies, self.settings.policy, self._resolver)
        policy = inherit_denied_paths(policies.get(alias or definition.name, server_policy), server_policy)
        if alias is None and remove_timeouts(policy) != remove_timeouts(server_policy):
            raise InvalidPolicy(
                f"`{definition.name}` runs in the MCP server `{definition.server_name}`, so they must have the same "
                "policy. Only their timeouts may differ.",
                tool=definition.name,
            )
        return source.add_secret_values(definition, policy)

    def attach_pool(self, binding: ToolBinding, alias: str | None, parameters: Mapping[str, Any] | None) -> ToolHandle:
        """Return a handle for `binding`. Names with the same group, alias, policy and parameters share a pool."""
        tool_group, policy = binding.tool_group, binding.policy
        state_names = () if policy.scope == "call" else tool_group.state_descriptions
        if policy.scope != "call" and tool_group.proof_failure and not state_names:
            state_names = ("all in-memory data of its file",)
        pool = self._registry.get_or_create_pool(
            (tool_group.key, alias, remove_timeouts(policy), repr(parameters)),
            lambda: self.backend.create_pool(binding, self.settings, parameters, state_names),
        )
        return self.backend.create_handle(binding, pool)
