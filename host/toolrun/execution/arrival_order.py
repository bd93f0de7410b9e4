"""`Arrival`: keeps the order of the asynchronous calls that have to wait before they can enter a pool's queue.

The first calls of a name resolve it in threads, which finish in any order. A call that is ready therefore waits for the
earlier calls of its event loop that go to the same worker. It never waits for a call of an unrelated tool.
"""

from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import asyncio

    from toolrun.execution.binding import ToolBinding


class LoopArrivals(dict["Arrival", None]):
    """The ordered set of the arrivals of one executor in one event loop."""

    is_release_scheduled = False


type ArrivalsByLoop = dict[asyncio.AbstractEventLoop, LoopArrivals]


class Arrival:
    """A call of `name`, for the duration of a `with` block. The caller must send it directly after the block.

    `arrivals_by_loop` belongs to the executor, and is empty while there is no arrival.
    """

    def __init__(self, arrivals_by_loop: ArrivalsByLoop, name: str) -> None:
        # A synchronous caller also imports this module, and does not need `asyncio`.
        import asyncio

        self._arrivals_by_loop = arrivals_by_loop
        self._loop = asyncio.get_running_loop()
        self._arrivals = arrivals_by_loop.get(self._loop) or LoopArrivals()
        self._name = name
        self._peer_names: tuple[str, ...] = ()
        self._turn_future: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._arrivals[self] = None
        self._arrivals_by_loop[self._loop] = self._arrivals
        return self

    def __exit__(self, *exc_info: object) -> None:
        del self._arrivals[self]
        if self._arrivals:
            self._schedule_release()
        else:
            del self._arrivals_by_loop[self._loop]

    async def wait_for_turn(self, binding: ToolBinding) -> None:
        """Wait until no earlier arrival has the same name or is for a tool that shares state with `binding`."""
        if next(iter(self._arrivals)) is not self:
            self._peer_names = (binding.tool_group.unsplit_group or binding.tool_group).tool_names
            self._turn_future = self._loop.create_future()
            self._schedule_release()
            await self._turn_future

    def _schedule_release(self) -> None:
        if not self._arrivals.is_release_scheduled and not self._loop.is_closed():
            self._arrivals.is_release_scheduled = True
            self._loop.call_soon(self._release_ready_arrivals)

    def _release_ready_arrivals(self) -> None:
        """Tasks resume in the order in which their futures are resolved."""
        self._arrivals.is_release_scheduled = False
        blocked_names: set[str] = set()
        for arrival in self._arrivals:
            future = arrival._turn_future
            if future and future.done():
                continue
            if future and arrival._name not in blocked_names and blocked_names.isdisjoint(arrival._peer_names):
                future.set_result(None)
            else:
                blocked_names.add(arrival._name)
