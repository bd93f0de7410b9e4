"""`Placement`: the record that the schedulers of one tool group share. It is used only in the driver's event loop."""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolrun.ray.cluster import Node
    from toolrun.ray.scheduler import NodeScheduler


class Placement:
    """The queue of a scheduler. The schedulers into which grants have split a stateful group share one.

    Attributes:
        queue_lock: Held by the caller that is next to get a node. `asyncio.Lock` is fair, so the order is FIFO.
        turn_holder: The scheduler that sent the last request. Another must wait until it has none in flight.
        home_node: The node on which the parts of a split group run, so that they have the same HOME.
    """

    def __init__(self) -> None:
        self.queue_lock = asyncio.Lock()
        self.turn_holder: NodeScheduler | None = None
        self.home_node: Node | None = None
