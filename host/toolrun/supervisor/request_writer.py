"""`RequestWriter`: writes frames to the request pipe of one worker, and buffers what the pipe cannot take yet."""

import os
import select
from _signal import SIG_IGN, SIGPIPE, getsignal  # type: ignore[import-not-found]

from toolrun.supervisor.pipes import WorkerPipes
from toolrun.supervisor.poll_set import PollSet
from toolrun_worker.protocol.framing import Frame, get_unsent_buffers
from toolrun_worker.protocol.shared_page import HAS_UNSENT_REQUEST, SharedPage

_MAX_BUFFERS_PER_WRITE = 512


class RequestWriter:
    """Never blocks. The transport lock guards it.

    Attributes:
        unsent_buffers: The data that is waiting for room in the pipe. While there is any, the pipe is polled.
    """

    def __init__(self, pipes: WorkerPipes, poll_set: PollSet, page: SharedPage) -> None:
        self.unsent_buffers: list[memoryview] = []
        self._pipes = pipes
        self._poll_set = poll_set
        self._page = page

    def write_frame(self, frame: Frame) -> None:
        """Write `frame` after all earlier ones. Raise `BrokenPipeError` if the worker has closed the pipe."""
        head, tail = frame
        if self.unsent_buffers:
            self.unsent_buffers += map(memoryview, frame)
            return
        try:
            # A frame without a tail is written whole or not at all.
            if not tail and getsignal(SIGPIPE) == SIG_IGN:
                os.write(self._pipes.request_fd, head)
                return
            # The host may stall right after a partial write, so the flag is set in advance.
            self._page[HAS_UNSENT_REQUEST] = bool(tail)
            sent_bytes = self._pipes.write_buffers(frame)
        except BlockingIOError:
            sent_bytes = 0
        self.unsent_buffers = get_unsent_buffers(frame, sent_bytes)
        self._page[HAS_UNSENT_REQUEST] = bool(self.unsent_buffers)
        if self.unsent_buffers:
            self._pipes.enlarge_message_pipes()
            self._poll_set.register_fd(self._pipes.request_fd, select.POLLOUT)

    def write_unsent_buffers(self) -> None:
        """Continue to write, because the pipe is ready."""
        if not self.unsent_buffers:
            return
        try:
            sent_bytes = self._pipes.write_buffers(self.unsent_buffers[:_MAX_BUFFERS_PER_WRITE])
            self.unsent_buffers = get_unsent_buffers(self.unsent_buffers, sent_bytes)
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.unsent_buffers = []
        if not self.unsent_buffers:
            self._page[HAS_UNSENT_REQUEST] = 0
            self._poll_set.unregister_fd(self._pipes.request_fd)
