"""The entry point of `python -m toolrun`."""

import os
import sys

# `python -m` prepends the working directory to `sys.path`, so the host could import an untrusted `json.py` from it.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from toolrun.cli import main

main()
