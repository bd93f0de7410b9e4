"""`PollSet`: the file descriptors of one worker that the host waits for."""

import select


class PollSet:
    """The same file descriptors in two pollers.

    Attributes:
        epoll: Can be shared by threads, and watched by an event loop.
        ordered_poller: For one thread. It tests the descriptors in the order of registration.
    """

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.ordered_poller = select.poll()

    def register_fd(self, fd: int, event_mask: int) -> None:
        """Add `fd` to both pollers."""
        self.epoll.register(fd, event_mask)
        self.ordered_poller.register(fd, event_mask)

    def unregister_fd(self, fd: int) -> None:
        """Remove `fd` from both pollers. Raise `FileNotFoundError` if it is not registered."""
        self.epoll.unregister(fd)
        self.ordered_poller.unregister(fd)
