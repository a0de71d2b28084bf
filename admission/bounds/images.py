"""Images, judged from their headers. Nothing is fetched, and no pixel is decoded."""

import binascii
import os
import string
from collections.abc import Iterable
from typing import Any

import imagesize

from admission.bounds.findings import Checks, count, violation
from admission.bounds.limits import Limits
from admission.request import Media
from admission.v1 import verdict_pb2 as pb

# A real header needs a few dozen reads, and a few more for each segment of its metadata.
MOST_READS, CHARACTERS_PER_READ, LARGEST_READ = 500, 1000, 1 << 16
PIECE_CHARACTERS = 8192
# Decoders skip these, line breaks above all.
NOT_BASE64 = bytes(set(range(256)) - set((string.ascii_letters + string.digits + "+/").encode()))
# In place of the size of an image that hides it behind more segments than any real one has.
HIDDEN = -1


def check_images(field: str, media: Iterable[Media], limits: Limits) -> Checks[None]:
    if not (images := [part for part in media if part.kind == "image"]):
        return
    yield count(pb.BOUND_IMAGES, field, len(images), "images")
    if len(images) <= limits.of(pb.BOUND_IMAGES):
        for image in images:
            if (size := pixels(image)) == HIDDEN:
                message = f"{image.field} has too many segments before its size. Save it anew."
                yield violation(
                    pb.REASON_INVALID_VALUE, pb.BOUND_IMAGE_PIXELS, image.field, message
                )
            yield count(pb.BOUND_IMAGE_PIXELS, image.field, max(size, 0), "pixels")


def pixels(image: Media) -> int:
    """0 for an image that is not inline, or whose header can't be read."""
    source: Any = image.value
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    if not isinstance(source, str):
        return 0
    # A data URL has a comma before its base64, and bare base64 has none.
    start = source.find(",") + 1
    width, height = imagesize.get(file := _Base64File(source, start), exif_rotation=False)
    if file.reads_left < 0:
        return HIDDEN
    return int(width * height) if min(width, height) > 0 else 0


class _Base64File:
    """Decodes no further than it is read, so most images cost a few kilobytes."""

    def __init__(self, text: str, start: int) -> None:
        self.reads_left = MOST_READS + len(text) // CHARACTERS_PER_READ
        self._text, self._next = text, start
        self._decoded, self._undecoded = bytearray(), b""
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise EOFError
        end = self._position + (min(size, LARGEST_READ) if size >= 0 else LARGEST_READ)
        self._decode_to(end)
        data = bytes(self._decoded[self._position : end])
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._decode_to(len(self._text))
        self._position = max(0, offset + (0, self._position, len(self._decoded))[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def _decode_to(self, end: int) -> None:
        while len(self._decoded) < end and self._next < len(self._text):
            piece = self._text[self._next : self._next + PIECE_CHARACTERS]
            self._next += len(piece)
            clean = self._undecoded + piece.encode().translate(None, NOT_BASE64)
            # Four characters make three bytes, but the last two or three make some too.
            last = self._next == len(self._text) and len(clean) % 4 > 1
            whole = len(clean) if last else len(clean) // 4 * 4
            self._decoded += binascii.a2b_base64(clean[:whole] + b"==")
            self._undecoded = clean[whole:]
