"""Images, judged from their headers. Nothing is fetched, and no pixel is decoded."""

import binascii
import os
from collections.abc import Iterable
from typing import Any

import imagesize

from admission.bounds.findings import Checks, count
from admission.bounds.limits import Limits
from admission.request import Media
from admission.v1 import verdict_pb2 as pb

# Real headers need a few dozen reads, and little of the file.
MOST_READS, LARGEST_READ = 500, 1 << 16


def check_images(field: str, media: Iterable[Media], limits: Limits) -> Checks[None]:
    if not (images := [part for part in media if part.kind == "image"]):
        return
    yield count(pb.BOUND_IMAGES, field, len(images), "images")
    if len(images) <= limits.of(pb.BOUND_IMAGES):
        for image in images:
            yield count(pb.BOUND_IMAGE_PIXELS, image.field, pixels(image), "pixels")


def pixels(image: Media) -> int:
    """0 for an image that is not inline, or whose header can't be read."""
    source: Any = image.value
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    if not isinstance(source, str):
        return 0
    # A data URL has a comma before its base64, and bare base64 has none.
    start = source.find(",") + 1
    width, height = imagesize.get(_Base64File(source, start), exif_rotation=False)
    return int(width * height) if min(width, height) > 0 else 0


class _Base64File:
    """Decodes only what is read, so a header behind megabytes of metadata costs no more."""

    def __init__(self, text: str, start: int) -> None:
        self._text, self._start = text, start
        self._size = (len(text) - start) * 3 // 4
        self._position = self._reads = 0

    def read(self, size: int = -1) -> bytes:
        self._reads += 1
        if self._reads > MOST_READS:
            raise EOFError
        size = min(size, LARGEST_READ) if size >= 0 else LARGEST_READ
        group, skipped = divmod(self._position, 3)
        first = self._start + 4 * group
        data = binascii.a2b_base64(self._text[first : first + 4 * (size // 3 + 2)] + "==")
        data = data[skipped : skipped + size]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position
