"""Byte streams over a non-blocking socket, with or without TLS.

One task may read while another writes. A stream reads only on request, and `write` returns when the kernel has all the
data, so a slow reader stops the sender instead of filling a buffer. asyncio's TLS transport cannot be half-closed.
"""

import asyncio
import socket
import ssl
from contextlib import suppress

CHUNK_BYTES = 2**17
# `sock_recv` does not yield to the event loop while data is available, which would starve other connections.
_READS_PER_YIELD = 4


class SocketStream:
    """An unencrypted stream. `unread_data` is returned before any data from the socket."""

    def __init__(self, connection: socket.socket, unread_data: bytes = b"") -> None:
        self.unread_data = unread_data
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._read_count = 0

    async def read(self) -> bytes:
        """Return the next bytes, or no bytes at the end of the stream."""
        if data := self.unread_data:
            self.unread_data = b""
            return data
        self._read_count += 1
        if self._read_count % _READS_PER_YIELD == 0:
            await asyncio.sleep(0)
        return await self._loop.sock_recv(self._socket, CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        """Send all of `data`."""
        if data:
            await self._loop.sock_sendall(self._socket, data)

    async def write_eof(self) -> None:
        """Close the sending direction. It is not an error if the peer has closed the connection."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)


class TLSStream:
    """A TLS session over `transport`. It is the client side if `server_hostname` is given."""

    def __init__(self, transport: SocketStream, context: ssl.SSLContext, server_hostname: str | None = None) -> None:
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl_object = context.wrap_bio(self._incoming, self._outgoing, server_hostname is None, server_hostname)
        self.unread_data = b""
        self._has_close_notify = False

    async def complete_handshake(self) -> None:
        """Raise `ssl.SSLError` or another `OSError` if the handshake fails."""
        while True:
            try:
                self.ssl_object.do_handshake()
            except ssl.SSLWantReadError:
                await self._transport.write(self._outgoing.read())
                if not (data := await self._transport.read()):
                    raise ConnectionResetError("the peer closed the connection during the TLS handshake") from None
                self._incoming.write(data)
            except ssl.SSLError:
                with suppress(OSError):
                    await self._transport.write(self._outgoing.read())
                raise
            else:
                return await self._transport.write(self._outgoing.read())

    async def read(self) -> bytes:
        """Return the next decrypted bytes, or no bytes after a `close_notify` alert or the end of `transport`."""
        if data := self.unread_data:
            self.unread_data = b""
            return data
        while not (plaintext := self._decrypt_records()) and not self._has_close_notify:
            # OpenSSL does not receive the end of `transport`, because it would then refuse to write.
            if not (data := await self._transport.read()):
                break
            self._incoming.write(data)
        return plaintext

    def _decrypt_records(self) -> bytes:
        records = []
        try:
            while self._incoming.pending and not self._has_close_notify:
                records.append(self.ssl_object.read(2**14))
                self._has_close_notify = not records[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._has_close_notify = True
        return b"".join(records)

    async def write(self, data: bytes) -> None:
        """Encrypt and send all of `data`."""
        if data:
            self.ssl_object.write(data)
            await self._transport.write(self._outgoing.read())

    async def write_eof(self) -> None:
        """Send a `close_notify` alert and close the sending direction. The stream remains readable."""
        # `unwrap` also looks for the peer's alert, and fails the session if it finds application data instead.
        unprocessed_data = self._incoming.read()
        with suppress(ssl.SSLError):
            self.ssl_object.unwrap()
        self._incoming.write(unprocessed_data)
        with suppress(OSError):
            await self._transport.write(self._outgoing.read())
        await self._transport.write_eof()


Stream = SocketStream | TLSStream
