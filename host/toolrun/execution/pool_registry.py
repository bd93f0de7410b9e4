"""`PoolRegistry`: the pools of one executor, the locks that guard them, and whether the executor is closed."""

from collections.abc import Callable, Hashable

from toolrun.errors import ToolrunError
from toolrun.execution.interfaces import ToolPool
from toolrun.supervisor.locks import InterruptSafeLock

EXECUTOR_CLOSED_MESSAGE = "This executor is closed. Create a new one."


class PoolRegistry[PoolT: ToolPool]:
    """The pools of one executor.

    Attributes:
        lock: Guards `pools` and the state of each local pool.
        routing_lock: Held while `ToolRouter` changes which pool a name maps to. Acquired before `lock`.
        is_executor_collected: Set by the executor's finalizer, which may run where no lock can be acquired. The
            backend polls it and then closes itself.
        recent_imports: The leading imports of recent code, which a prestarted sandbox runs in advance.
    """

    def __init__(self) -> None:
        self.lock = InterruptSafeLock()
        self.routing_lock = InterruptSafeLock()
        self.pools: dict[Hashable, PoolT] = {}
        self.is_closed = False
        self.is_executor_collected = False
        self.recent_imports: tuple[str, ...] = ()

    def require_open(self, tool_name: str) -> None:
        """Raise `ToolrunError` if the executor is closed."""
        if self.is_closed:
            raise ToolrunError(EXECUTOR_CLOSED_MESSAGE, tool=tool_name)

    def get_or_create_pool(self, key: Hashable, create_pool: Callable[[], PoolT]) -> PoolT:
        """Return the pool for `key`. A draining pool returns to service."""
        with self.lock:
            if key not in self.pools:
                self.pools[key] = create_pool()
            pool = self.pools[key]
            pool.is_draining = False
        return pool

    def drain_pools(self, pools: set[PoolT]) -> None:
        """Stop and remove `pools`, which no name maps to any more. Their calls in progress finish first."""
        with self.lock:
            for pool in pools:
                pool.drain_workers()
            self.remove_drained_pools()

    def remove_drained_pools(self) -> None:
        """Remove the draining pools that have no caller left."""
        with self.lock:
            self.pools = {key: pool for key, pool in self.pools.items() if pool.is_busy or not pool.is_draining}

    def reset_after_fork(self) -> None:
        """Replace the locks, which another thread of the parent may have held."""
        self.lock, self.routing_lock = InterruptSafeLock(), InterruptSafeLock()
