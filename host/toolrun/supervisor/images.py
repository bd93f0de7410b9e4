"""Finds the images in a worker's response: those that code has displayed, and those in a returned value."""

import re
from itertools import islice
from typing import Any

from toolrun_worker.protocol.messages import IMAGES_KEY

# The file signatures of the image formats that models accept. Each group's name is a MIME subtype.
IMAGE_SIGNATURE = rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF(?s:....)WEBP)"
# Searching all of a large table would take longer than decoding it.
_MAX_SEARCHED_ITEMS = 1000


def split_displayed_images(response: Any) -> tuple[Any, tuple[bytes, ...]]:
    """Return the value and the displayed images in the untrusted `response` of `run_code`."""
    if type(response) is dict and type(images := response.get(IMAGES_KEY)) is list:
        return response.get("value"), tuple(filter(_is_image, images))
    return response, ()


def find_returned_images(value: object) -> tuple[bytes, ...]:
    """Return the images among the first `_MAX_SEARCHED_ITEMS` items of `value`, in breadth-first order."""
    images: tuple[bytes, ...] = ()
    items: list[Any] = [value]
    for item in items:
        if (item_type := type(item)) is dict or item_type is list:
            items += islice(item.values() if item_type is dict else item, _MAX_SEARCHED_ITEMS - len(items))
        elif item_type is bytes and _is_image(item):
            images += (item,)
    return images


def _is_image(value: object) -> bool:
    return type(value) is bytes and re.match(IMAGE_SIGNATURE, value) is not None
