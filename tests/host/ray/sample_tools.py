"""The stateful tools that both executors run. The tests copy this file, and never import it."""

import asyncio
import os
import socket
import time

notes = []
event = asyncio.Event()


def crash(code: int):
    if code:
        os._exit(code)
    return code


def add_note(text):
    notes.append(text)
    return len(notes)


def list_notes():
    return notes


async def wait_for_event():
    await event.wait()
    return "woken"


def block_worker():
    time.sleep(20)


def set_event():
    event.set()


def read_file(path: str):
    with open(path) as file:
        return file.read()


def get_environment():
    return dict(os.environ)


def connect_to_port(port: int):
    socket.create_connection(("127.0.0.1", port), 2).close()
