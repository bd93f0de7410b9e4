"""The stateless tools that both executors run. The tests copy this file, and never import it."""

import sys
import time


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def echo(value):
    return value


def print_output():
    print("out")
    print("err", file=sys.stderr)
    return 1


def divide(by: int):
    print("dividing")
    return 12 // by


def sleep_for(seconds: float):
    time.sleep(seconds)
    return seconds


def count_to(last: int, fail: bool = False):
    yield from range(1, last + 1)
    if fail:
        raise KeyError("the end")


def get_module_path(seconds: float = 0):
    """On a node, this file is in that node's cache."""
    time.sleep(seconds)
    return __file__
