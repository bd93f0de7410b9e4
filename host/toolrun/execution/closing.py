"""`Closable`: the context manager methods of the public classes that own processes."""

from typing import Self


class Closable:
    """Calls `close` at the end of a `with` or `async with` statement."""

    def close(self) -> None:
        """Release all resources. It may block."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)
