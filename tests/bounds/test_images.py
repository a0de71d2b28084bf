"""An image counts for its size in pixels, which its header gives."""

import base64
import io

import pytest
from PIL import Image

from tests.cases.guard import asking, image
from tests.support.requests import judge


def encoded(size, kind="PNG", **options):
    Image.new("RGB", size).save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def added_tokens(model, part, path="/v1/chat/completions"):
    with_it, without = (
        judge(
            asking([*parts, {"type": "text", "text": "a"}]), model, guard=True, path=path
        ).passed.cost
        for parts in ([part], [])
    )
    assert with_it.estimated
    return with_it.prompt_tokens - without.prompt_tokens


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")),
        ("JPEG", {"icc_profile": b"x" * 3_000_000}),
    ],
    ids=lambda value: str(value)[:15],
)
def test_an_image_counts_for_its_patches(smol, kind, options):
    assert added_tokens(smol, image(encoded((560, 280), kind, **options))) == 200


def test_anthropics_form_counts_the_same(smol):
    source = {"type": "base64", "media_type": "image/png", "data": encoded((560, 280))}
    assert added_tokens(smol, {"type": "image", "source": source}, "/v1/messages") == 200


@pytest.mark.parametrize(
    "url", ["https://example.com/a.png", "data:image/png;base64,é" + "A" * 10**6], ids=len
)
def test_an_image_whose_size_is_unknown_counts_neither_for_0_nor_for_its_base64(smol, url):
    assert added_tokens(smol, {"type": "image_url", "image_url": {"url": url}}) == 1000


def test_a_file_in_a_block_of_an_unknown_type_does_not_count_for_its_base64(smol):
    block = {"type": "document", "source": {"type": "base64", "data": "A1" * 10**6}}
    assert 0 < added_tokens(smol, block, "/v1/messages") < 100


@pytest.mark.parametrize("gap", ["\n", "\r\n", " "])
@pytest.mark.parametrize("metadata", [0, 5000, 300_000])
def test_base64_in_lines_counts_the_same(smol, gap, metadata):
    text = encoded((560, 280), "JPEG", icc_profile=b"x" * metadata)
    lines = gap.join(text[start : start + 76] for start in range(0, len(text), 76))
    assert added_tokens(smol, image(lines)) == 200


def test_a_size_that_hides_behind_thousands_of_segments_is_refused(smol):
    real = base64.b64decode(encoded((560, 280), "JPEG"))
    hidden = base64.b64encode(real[:2] + b"\xff\xfe\x00\x02" * 5000 + real[2:]).decode()
    assert judge(asking([image(hidden)]), smol, guard=True).bounds == ["image_pixels"]
