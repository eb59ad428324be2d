import base64
import os
import random
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile

from tuneyard.data.images import image_hash, load_image, locate_image, thumbnail_uri
from tuneyard.errors import BadRow


def stored(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def seen(image, kind="PNG", **options):
    result = load_image(locate_image(stored(image, kind, **options), None))
    assert result.mode == "RGB"
    return result


def reason(function, *arguments):
    with pytest.raises(BadRow) as caught:
        function(*arguments)
    return caught.value.reason


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_taken_sideways_is_upright(kind):
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left edge is the top
    upright = seen(image, kind, exif=exif)
    assert upright.size == (32, 64)
    assert upright.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


def test_transparency_lies_on_white():
    assert seen(Image.new("RGBA", (4, 4), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(Image.new("RGBA", (4, 4), (255, 0, 0, 128))).getpixel((0, 0)) == (255, 127, 127)
    assert seen(Image.new("LA", (4, 4), (0, 0))).getpixel((0, 0)) == (255, 255, 255)
    for mode, kind, key in [("P", "GIF", 0), ("P", "PNG", 0), ("RGB", "PNG", (0, 0, 0)), ("I;16", "PNG", 0)]:
        assert seen(Image.new(mode, (4, 4)), kind, transparency=key).getpixel((0, 0)) == (255, 255, 255)


def test_greyscale_and_cmyk_keep_their_colour():
    assert seen(Image.new("L", (4, 4), 90)).getpixel((0, 0)) == (90, 90, 90)
    assert seen(Image.new("1", (4, 4), 1)).getpixel((0, 0)) == (255, 255, 255)
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert seen(cyan, "JPEG").getpixel((0, 0)) == pytest.approx((0, 255, 255), abs=3)
    assert seen(cyan, "TIFF", icc_profile=b"no profile").getpixel((0, 0)) == (0, 255, 255)


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_greys_are_scaled_not_clipped(kind, dtype, white):
    image = Image.fromarray((np.array([[0, 0.2, 0.6, 1]]) * white).astype(dtype))
    assert np.asarray(seen(image, kind))[0, :, 0].tolist() == [0, 51, 153, 255]


def test_a_dark_16_bit_picture_stays_dark():
    assert seen(Image.fromarray(np.full((2, 2), 250, dtype=np.uint16))).getpixel((0, 0)) == (1, 1, 1)


def test_one_file_has_one_hash_however_it_is_given(tmp_path):
    content = stored(Image.new("RGB", (4, 4), "red"))
    (tmp_path / "a b").mkdir()
    (file := tmp_path / "a b" / "x.png").write_bytes(content)
    uri = "data:image/png;base64," + base64.b64encode(content).decode()
    forms = ["a b/x.png", "a b\\x.png", str(file), file.as_uri(), content, uri, uri.rstrip("=")]
    forms += [{"bytes": content, "path": "gone.png"}, {"bytes": None, "path": "a b/x.png"}, {"url": uri}]
    assert len({image_hash(locate_image(form, tmp_path)) for form in forms}) == 1
    assert locate_image(content, None) == uri


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_an_enormous_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, side):
    content = bytearray(stored(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "x.png").write_bytes(content)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert reason(image_hash, str(tmp_path / "x.png")) == "image too large"
    assert reason(load_image, str(tmp_path / "x.png")) == "image too large"


def test_what_is_no_picture_is_a_bad_row_with_its_reason(tmp_path):
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    (tmp_path / "figure.eps").write_bytes(stored(Image.new("RGB", (4, 4)), "EPS"))
    os.mkfifo(tmp_path / "pipe")
    cases = {
        "missing image": ["gone.png", ".", "pipe", "x" * 5000, "nul\0.png"],
        "broken image": ["page.png", "figure.eps", b"junk", "data:image/png;base64,A", "data:,é"],
        "image is a URL": ["https://example.invalid/x.png", {"url": "s3://bucket/x.png"}],
        "wrong type": [7, {}, " ", ["x.png"]],
    }
    for expected, values in cases.items():
        for value in values:
            assert reason(lambda value: load_image(locate_image(value, tmp_path)), value) == expected, value
    assert reason(locate_image, "x.png", None) == "missing image"


def test_damage_anywhere_gives_a_picture_or_a_bad_row():
    rng, outcomes = random.Random(0), set()
    noise = Image.frombytes("RGB", (24, 24), rng.randbytes(24 * 24 * 3))
    for kind in ("PNG", "JPEG", "GIF", "WEBP"):
        content = stored(noise, kind)
        assert reason(lambda cut: load_image(locate_image(cut, None)), content[: len(content) // 2]) == "broken image"
        for _ in range(25):
            at = rng.randrange(40, len(content))
            try:
                outcomes.add(load_image(locate_image(content[:at] + b"\xff\0" + content[at + 2 :], None)).mode)
            except BadRow as problem:
                outcomes.add(problem.reason)
    assert outcomes - {"image too large"} == {"RGB", "broken image"}


def test_a_thumbnail_keeps_the_shape_and_is_small():
    noise = Image.frombytes("RGB", (600, 300), random.Random(0).randbytes(600 * 300 * 3))
    uri = thumbnail_uri(noise)
    assert uri.startswith("data:image/png;base64,")
    assert len(uri) < 16_000
    assert load_image(uri).size == (128, 64)
