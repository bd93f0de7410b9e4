"""Copies stdin to a file (`upload PATH`), or a file to stdout (`download PATH`). On failure, exits with the errno."""

import os
import sys

_, direction, path = sys.argv
try:
    if direction == "upload":
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(sys.stdin.buffer.read())
    else:
        with open(path, "rb") as file:
            sys.stdout.buffer.write(file.read())
except OSError as error:
    sys.stderr.write(str(error))
    sys.exit(error.errno)
