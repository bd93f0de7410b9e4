"""`GroupSelector`: splits the tools of a file into groups that have equal policies and equal stored grants.

A worker has one sandbox, so this is what keeps a grant from reaching another tool of the same file.
"""

import os
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import lru_cache

from toolrun.errors import InvalidPolicy
from toolrun.execution.binding import ToolBinding
from toolrun.execution.home_groups import split_by_home
from toolrun.execution.launcher import ExecutorSettings
from toolrun.policy import Policy, inherit_denied_paths
from toolrun_runtimes.base import ToolDefinition, ToolGroup
from toolrun_runtimes.formatting import log_warning


@lru_cache(maxsize=256)
def remove_timeouts(policy: Policy) -> Policy:
    """Return the part of `policy` that must be equal for two tools to share a worker."""
    return replace(policy, timeout=1, setup_timeout=1)


class GroupSelector:
    """Selects the group of each tool for one executor. If `config_directory` is None, stored grants are ignored."""

    def __init__(self, settings: ExecutorSettings, config_directory: str | None) -> None:
        self._settings = settings
        self._config_directory = config_directory
        # For each file scope group and version of the grant store: the part that contains each tool.
        self._parts: dict[tuple[ToolGroup, Hashable], dict[str, ToolGroup]] = {}
        # For each group's key: the result of `split_by_home`.
        self._home_parts: dict[str, dict[str, ToolGroup]] = {}
        # For the location of each group that grants split: the first tool that was used, or None after the warning.
        self._first_split_tools: dict[str, str | None] = {}

    def select_policy(self, tool_name: str, registered_policy: Policy | None) -> Policy:
        """Return the executor's policy for `tool_name`, or else `registered_policy`, or else the default policy."""
        policy = self._settings.policies.get(tool_name) or registered_policy or self._settings.policy
        return inherit_denied_paths(policy, registered_policy)

    def read_grant_store_version(self) -> Hashable:
        """Return a value that changes whenever the stored grants do, or None if there are none."""
        if self._config_directory is None or not os.path.exists(self._config_directory):
            return None
        from toolrun.permissions.grant_store import get_grant_store_path

        try:
            status = os.lstat(get_grant_store_path())
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def select_group(
        self, definition: ToolDefinition, group: ToolGroup, policy: Policy, running_bindings: Iterable[ToolBinding]
    ) -> ToolGroup:
        """Return the part of `group` that runs `definition` under `policy`, whose scope is not `"call"`.

        `running_bindings` are those that have a worker. Their tools stay in it when the stored grants change.

        Raises:
            InvalidPolicy: The tool shares a variable with a tool that has a different policy.
            SetupFailure: The code cannot be read or analyzed.
        """
        group = self._select_by_grants(definition, group, policy, running_bindings)
        # The homes of a cluster are on its nodes.
        if self._config_directory is not None:
            group = self._select_by_home(definition.name, group, policy)
        self._warn_if_split(definition.name, group)
        return group

    def clear_cache(self) -> None:
        """Release the groups of a previous resolver generation."""
        self._parts, self._home_parts = {}, {}

    def _select_by_grants(
        self, definition: ToolDefinition, group: ToolGroup, policy: Policy, running_bindings: Iterable[ToolBinding]
    ) -> ToolGroup:
        if len(group.tool_names) == 1:
            return group
        store_version = self.read_grant_store_version()
        has_own_policies = self._settings.policies or any(map(group.get_tool_policy, group.tool_names))
        if has_own_policies:
            self._require_same_policy(definition, policy)
        elif store_version is None:
            return group
        if policy.scope != "file":
            return group
        part = self._get_parts(group, store_version)[definition.name]
        # Only a binding from another version of the store can have a different partition.
        peers = [
            binding
            for binding in running_bindings
            if binding.grant_store_version != store_version or binding.tool_group.key != part.key
            if definition.name in binding.tool_group.tool_names and binding.file_group_key == group.key
            if remove_timeouts(binding.policy) == remove_timeouts(policy)
        ]
        state_peer_names = definition.get_group(group_by_file=False).tool_names if peers else ()
        for names in (state_peer_names, part.tool_names):
            for binding in peers:
                if binding.tool_name in names:
                    return binding.tool_group
        return part

    def _select_by_home(self, tool_name: str, part: ToolGroup, policy: Policy) -> ToolGroup:
        group = part.unsplit_group or part
        if (home_parts := self._home_parts.get(group.key)) is None:
            home_parts = self._home_parts[group.key] = split_by_home(group, self._settings.build_home_settings(policy))
        if (home_part := home_parts.get(tool_name)) is None:
            return part
        tool_names = set(part.tool_names).intersection(home_part.tool_names)
        if len(tool_names) == len(home_part.tool_names):
            return home_part
        return home_part.select_tools(tool_names).mark_as_part_of(home_part)

    def _warn_if_split(self, tool_name: str, part: ToolGroup) -> None:
        """Warn when a second part is used, because only then can state differ between them."""
        first_name = self._first_split_tools.setdefault(part.location, tool_name) if part.unsplit_group else None
        if first_name and first_name not in part.tool_names:
            self._first_split_tools[part.location] = None
            log_warning(
                f"`{first_name}` and `{tool_name}` have different grants or limits, so they run in separate workers. "
                "They share a HOME and take turns, but do not share in-memory state, such as that of a library. "
                "To give them one worker, give them the same policy and the same stored grants."
            )

    def _get_parts(self, file_group: ToolGroup, store_version: Hashable) -> dict[str, ToolGroup]:
        def get_key(group: ToolGroup) -> Hashable:
            policy = self.select_policy(group.tool_names[0], group.get_tool_policy(group.tool_names[0]))
            if policy.scope != "file":
                return None
            if store_version is None:
                return remove_timeouts(policy)
            from toolrun.permissions.stored_grants import find_stored_permissions

            return remove_timeouts(policy), find_stored_permissions(group)

        if (parts := self._parts.get((file_group, store_version))) is None:
            parts = {name: part for part in file_group.split_by_key(get_key) for name in part.tool_names}
            self._parts[file_group, store_version] = parts
        return parts

    def _require_same_policy(self, definition: ToolDefinition, policy: Policy) -> None:
        name, group = definition.name, definition.get_group(group_by_file=False)
        for peer_name in group.tool_names:
            peer_policy = self.select_policy(peer_name, group.get_tool_policy(peer_name))
            if peer_name != name and remove_timeouts(peer_policy) != remove_timeouts(policy):
                shared_state = ", ".join(group.state_descriptions) or "a variable"
                raise InvalidPolicy(
                    f"`{name}` and `{peer_name}` share {shared_state}, so they must have the same "
                    "policy. Only their timeouts may differ.",
                    tool=name,
                )
