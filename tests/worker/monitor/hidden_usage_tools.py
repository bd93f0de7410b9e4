"""Tools for `test_hidden_usage.py`. Each `hold_*` function tries to keep `size` bytes that /proc does not show."""

import asyncio
import ctypes
import fcntl
import mmap
import multiprocessing
import os
import resource
import socket
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

MIB = 2**20
CHUNK = b"x" * 2**16
retained = []

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def run_workload(name: str, size: int, sleep_seconds: float = 0):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    globals()[name](size)
    time.sleep(sleep_seconds)


def fill_buffer(fd):
    os.set_blocking(fd, False)
    byte_count = 0
    with suppress(BlockingIOError):
        while True:
            byte_count += os.write(fd, CHUNK)
    return byte_count


def create_full_socket_pair():
    sender, receiver = socket.socketpair()
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * MIB)
    return sender, receiver, fill_buffer(sender.fileno())


def create_deleted_file(size):
    file = tempfile.TemporaryFile(dir=os.environ["HOME"], buffering=0)  # noqa: SIM115
    for _ in range(size // len(CHUNK)):
        file.write(CHUNK)
    return file


def send_descriptors(fds):
    sender, receiver = socket.socketpair()
    socket.send_fds(sender, [b"x"], fds)
    retained.append(sender)
    return receiver


def hold_discarded_pages(size):
    retained.append(mapping := mmap.mmap(-1, size))
    for offset in range(0, size, MIB):
        mapping[offset : offset + MIB] = b"x" * MIB
        mapping.madvise(mmap.MADV_DONTNEED, offset, MIB)


def hold_partly_unmapped_pages(size):
    for _ in range(size // (8 * MIB)):
        address = libc.mmap(None, 8 * MIB, 3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
        ctypes.memset(address, 1, 8 * MIB)
        libc.munmap(address + 2**16, 8 * MIB - 2**16)
        mmap.mmap(-1, 1).close()


def hold_unix_buffers(size):
    while size > 0:
        retained.append(pair := create_full_socket_pair())
        size -= pair[2]


def hold_buffers_of_closed_senders(size):
    while size > 0:
        sender, receiver, byte_count = create_full_socket_pair()
        sender.close()
        retained.append(receiver)
        size -= byte_count


def hold_unaccepted_connections(size):
    retained.append(listener := socket.create_server(("127.0.0.1", 0), backlog=1000))
    while size > 0:
        with socket.create_connection(listener.getsockname()) as client:
            size -= fill_buffer(client.fileno())


def hold_pipe_buffers(size):
    while size > 0:
        read_fd, write_fd = os.pipe()
        with suppress(PermissionError):
            fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, MIB)
        size -= max(fill_buffer(write_fd), len(CHUNK))
        os.close(write_fd)
        retained.append(read_fd)


def hold_sockets_in_flight(size):
    while size > 0:
        sender, receiver, byte_count = create_full_socket_pair()
        with sender, receiver:
            retained.append(send_descriptors([receiver.fileno()]))
        size -= byte_count


def hold_nested_sockets_in_flight(size):
    carrier = socket.socket()
    while size > 0:
        sender, receiver, byte_count = create_full_socket_pair()
        with sender, receiver, carrier as previous_carrier:
            carrier = send_descriptors([receiver.fileno(), previous_carrier.fileno()])
        retained.pop().close()
        size -= byte_count
    retained.append(carrier)


def hold_mapped_deleted_files(size):
    for _ in range(size // (4 * MIB)):
        with create_deleted_file(4 * MIB) as file:
            libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)


def hold_deleted_files_in_flight(size):
    for _ in range(size // (4 * MIB)):
        with create_deleted_file(4 * MIB) as file:
            retained.append(send_descriptors([file.fileno()]))


def map_zero_device(size):
    with open("/dev/zero", "r+b") as device:
        mmap.mmap(device.fileno(), size)


def query_landlock_version(_):
    assert libc.syscall(444, None, 0, 1) > 0


def reuse_memory(size):
    """Use `size` bytes at a time, alternately in a shared mapping and on the heap."""
    for index in range(4):
        with mmap.mmap(-1, size - index * MIB) as mapping:
            for offset in range(0, len(mapping), mmap.PAGESIZE):
                mapping[offset] = 1
            time.sleep(0.03)
        retained.append(mmap.mmap(-1, 1))
        heap_data = b"x" * size
        time.sleep(0.03)
        del heap_data


def reuse_mappings_in_threads(size):
    """Keep small mappings that are created while other threads use temporary ones of `size` bytes."""

    def create_mappings(_):
        mmap.mmap(-1, size).close()
        return mmap.mmap(-1, 1)

    with ThreadPoolExecutor(3) as pool:
        retained.extend(pool.map(create_mappings, range(100)))
    time.sleep(0.05)


def reuse_disk(size):
    """Use `size` bytes at a time, in a deleted file that is mapped and closed."""
    for _ in range(8):
        with create_deleted_file(size) as file:
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        time.sleep(0.04)
        libc.munmap(address, size)


def use_many_connections(count):
    async def exchange_messages():
        pairs = [socket.socketpair() for _ in range(count)]
        streams = [[await asyncio.open_connection(sock=endpoint) for endpoint in pair] for pair in pairs]
        await asyncio.sleep(0.15)
        for (_, writer), (reader, other_writer) in streams:
            writer.write(CHUNK)
            assert await reader.readexactly(len(CHUNK)) == CHUNK
            writer.close()
            other_writer.close()

    retained.extend([(os.pipe(), socket.socket()) for _ in range(count)])
    asyncio.run(exchange_messages())


def use_processes_and_sqlite(count):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert sum(pool.map(abs, [-1] * count)) == count
    assert subprocess.run(["cat"], input=CHUNK, capture_output=True, pipesize=MIB).stdout == CHUNK
    with closing(sqlite3.connect(f"{os.environ['HOME']}/data.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE items (value); DROP TABLE items")
