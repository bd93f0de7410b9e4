"""Decides from the stack whether a `KeyboardInterrupt` could leave toolrun's state or a module inconsistent."""

from __future__ import annotations

import sys
from types import FrameType

_OWN_PACKAGE_NAME = "toolrun_worker"


def find_own_frame(frame: FrameType | None) -> FrameType | None:
    """Return the frame of toolrun that `frame` is, or that called it through the standard library only."""
    while frame and _get_package_name(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return frame if frame and _get_package_name(frame) == _OWN_PACKAGE_NAME else None


def is_in_protected_import(frame: FrameType | None) -> bool:
    """Return whether the stack has an import by toolrun, or of the standard library, which toolrun also uses.

    An interrupted import of a package leaves its submodules in `sys.modules`, so a second import can fail.
    """
    while frame:
        if frame.f_code.co_name == "_find_and_load" and "importlib" in _get_package_name(frame):
            is_standard = str(frame.f_locals.get("name")).partition(".")[0] in sys.stdlib_module_names
            if is_standard or (frame.f_back and _get_package_name(frame.f_back) == _OWN_PACKAGE_NAME):
                return True
        frame = frame.f_back
    return False


def _get_package_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
