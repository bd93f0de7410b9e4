"""Collects the images that code displays: Matplotlib figures, Pillow images and the arguments of `display`.

As in a notebook, the figures that are open in `pyplot` are rendered and closed by `show` and at the end of a call.
Neither library is imported here.
"""

from __future__ import annotations

import builtins
import sys
from contextlib import suppress
from typing import Any

from toolrun_worker import serialization
from toolrun_worker.import_hooks import register_post_import_hook
from toolrun_worker.protocol.messages import IMAGES_KEY

_displayed_images: list[bytes] = []


def install_display_hooks() -> None:
    """Add the built-in function `display`, and make the `show` functions of Matplotlib and Pillow display images."""
    vars(builtins)["display"] = display
    register_post_import_hook("matplotlib.pyplot", _patch_pyplot)
    register_post_import_hook("matplotlib.figure", lambda module: setattr(module.Figure, "show", _show_object))
    register_post_import_hook("PIL.Image", lambda module: setattr(module.Image, "show", _show_object))


def display(*values: object) -> None:
    """Add each figure or image to `Result.images`, and print the `repr` of any other value."""
    for value in values:
        if is_figure(value):
            # Matplotlib's `Figure` has a conversion to PNG.
            _displayed_images.append(serialization.normalize_value(value))
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(value)
        elif _is_instance(value, "PIL.Image", "Image"):
            _displayed_images.append(serialization.normalize_value(value))
        else:
            print(repr(value))


def is_figure(value: object) -> bool:
    """Return whether `value` is a Matplotlib figure."""
    return _is_instance(value, "matplotlib.figure", "Figure")


def attach_images(value: object) -> object:
    """Return the response for `value` and the images of the call, including the figures that are still open."""
    if "matplotlib.pyplot" in sys.modules:
        _show_open_figures()
    if not _displayed_images:
        return value
    images = _displayed_images.copy()
    _displayed_images.clear()
    if type(value) is serialization.EncodedValue:
        value = serialization.decode_value(value.data)
    return {IMAGES_KEY: images, "value": value}


def discard_images() -> None:
    """Forget the images and figures of a failed call, so that they are not part of the next result."""
    _displayed_images.clear()
    with suppress(Exception):
        sys.modules["matplotlib.pyplot"].close("all")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _patch_pyplot(pyplot: Any) -> None:
    def show(*args: object, **kwargs: object) -> None:
        """Add the open figures to `Result.images`, and close them."""
        _show_open_figures()

    pyplot.show = show


def _show_object(self: object, *args: object, **kwargs: object) -> None:
    display(self)


def _show_open_figures() -> None:
    pyplot = sys.modules["matplotlib.pyplot"]
    for figure_number in pyplot.get_fignums():
        figure = pyplot.figure(figure_number)
        # A function such as `savefig` creates an empty figure if none is open.
        if len(figure.get_children()) > 1:
            display(figure)
        else:
            pyplot.close(figure)
