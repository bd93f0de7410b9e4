"""`PoolConfig`: how many workers a tool group may have, and what is lost when one of them stops."""

from collections.abc import Callable
from functools import cache, partial

from msgspec import Struct

from toolrun.execution.binding import ToolBinding
from toolrun_runtimes.base import MAX_REPLICA_LIMIT, ToolGroup
from toolrun_runtimes.launch import SetupFailure


class PoolConfig(Struct, frozen=True):
    """The settings of one pool.

    Attributes:
        max_workers: The maximum number of workers.
        has_automatic_replicas: Whether `max_workers` is the default for stateless tools, which a cluster may exceed.
        retained_worker_count: How many workers of a stateless pool are exempt from the idle timeout.
        state_names: Describes the in-memory state of the tools. Empty if they are stateless.
        split_key: Equal for the pools into which grants have split one stateful group. None for any other pool.
        get_state_users: Returns the tools that visibly use module variables or an instance. The state of the other
            tools is only assumed, because a library or a file may hold some.
        release_snapshot: Lets the next worker load the current requirements and objects, instead of those of a replica.
        alias: The name that the caller uses for the tool, if that is not the tool's own.
    """

    max_workers: int
    has_automatic_replicas: bool
    retained_worker_count: int
    state_names: tuple[str, ...]
    split_key: str | None
    get_state_users: Callable[[], frozenset[str]]
    release_snapshot: Callable[[], None]
    alias: str | None = None


def build_pool_config(binding: ToolBinding, state_names: tuple[str, ...]) -> PoolConfig:
    """Return the settings for the tool group and policy of `binding`."""
    tool_group, policy = binding.tool_group, binding.policy
    is_call_scope = policy.scope == "call"
    replica_limit = MAX_REPLICA_LIMIT if is_call_scope else tool_group.replica_limit
    return PoolConfig(
        max_workers=policy.workers or replica_limit,
        has_automatic_replicas=not (policy.workers or state_names) and replica_limit == MAX_REPLICA_LIMIT,
        # The last worker holds an import that may be slow, or shows `Executor.add` that its parameters are in use.
        retained_worker_count=int(is_call_scope or tool_group.accepts_parameters),
        state_names=state_names,
        split_key=tool_group.unsplit_group.location if tool_group.unsplit_group and state_names else None,
        get_state_users=cache(partial(_find_state_users, tool_group)) if state_names else frozenset,
        alias=binding.alias,
        release_snapshot=tool_group.release_snapshot,
    )


def _find_state_users(tool_group: ToolGroup) -> frozenset[str]:
    try:
        groups = [group for group in tool_group.get_tool_scope_groups() if group.state_descriptions]
    except SetupFailure, OSError:
        groups = [tool_group]
    return frozenset(name for group in groups for name in group.tool_names).intersection(tool_group.tool_names)
