"""A tool in its own file, so that its grant does not split another. The tests copy this file."""

import time


def append_to_journal(path: str, item: int, seconds: float):
    with open(path, "a") as file:
        file.write(f"{item} {__file__}\n")
    time.sleep(seconds)
    return item
