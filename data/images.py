"""Finds the image that a row names, and decodes it as a person would see it."""

import base64
import hashlib
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from PIL import Image, ImageOps

from ..errors import BadRow

# A file of a few kilobytes can declare a picture that fills the memory.
MAX_DECODED_PIXELS = 120_000_000
# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_THUMBNAIL_SIDE = 128
_DATA = "data:"


def locate_image(value: Any, folder: Path | None) -> str:
    """An absolute path or a data URI, from either, a relative path, bytes, or a `datasets` Image value."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        with _opened(BytesIO(value), "its image") as image:
            return _data_uri(value, image.get_format_mimetype())
    if not isinstance(value, str) or not value.strip():
        raise BadRow("wrong type", "an image is not a path, bytes or a data URI. Give one of those")
    value = value.strip()
    if value.startswith(_DATA):
        return value
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    if "://" in value:
        # The rest of a URL may hold a signature.
        raise BadRow("image is a URL", "its image is a URL, which is never fetched. Download it, and give its path")
    if folder is None and not Path(value).is_absolute():
        raise BadRow("missing image", f"{value[:200]} has no local folder to be found in. Download data and images")
    paths = [((folder or Path()) / spelling).absolute() for spelling in (value, value.replace("\\", "/"))]
    return str(next(filter(os.path.isfile, paths), paths[0]))


def image_file(location: str) -> Path | None:
    return None if location.startswith(_DATA) else Path(location)


def image_hash(location: str) -> str:
    """Of the file's bytes, wherever they are kept. Checks the header too, and decodes nothing."""
    with _stream(location) as stream, _opened(stream, _name(location)):
        stream.seek(0)
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]  # type: ignore[call-overload]


def load_image(location: str) -> Image.Image:
    """8-bit RGB, upright, and on white where it was transparent. Of an animation, the first frame."""
    with _stream(location) as stream, _opened(stream, _name(location)) as stored:
        stored.load()
        # A viewer shows a picture with damaged EXIF data as it is stored.
        with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
            ImageOps.exif_transpose(stored, in_place=True)
        image = _eight_bits(_from_cmyk(stored))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def thumbnail_uri(image: Image.Image) -> str:
    """A PNG data URI of a few kilobytes."""
    small, file = image.copy(), BytesIO()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.quantize(128).save(file, "PNG", icc_profile=None)
    return _data_uri(file.getvalue(), "image/png")


def _data_uri(content: bytes, kind: str | None) -> str:
    return f"{_DATA}{kind or 'application/octet-stream'};base64,{base64.b64encode(content).decode()}"


def _name(location: str) -> str:
    return "its image" if location.startswith(_DATA) else f"the image {location[:300]}"


def _stream(location: str) -> IO[bytes]:
    path = image_file(location)
    if path is None:
        try:
            return BytesIO(base64.b64decode(unquote(location.partition(",")[2]) + "=="))
        except ValueError:
            raise BadRow("broken image", "its image's data URI is not base64. Encode the file again") from None
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise BadRow("missing image", f"there is no image {location[:300]}. Put it there, or fix the path")
    try:
        return path.open("rb")
    except OSError as error:
        raise BadRow("missing image", f"{_name(location)} cannot be opened ({error.strerror}). Allow it") from None


@contextmanager
def _opened(stream: IO[bytes], name: str) -> Iterator[Any]:
    """An image whose header is read. A failure to decode it within the block is a bad row too."""
    too_large = BadRow("image too large", f"{name} has over {MAX_DECODED_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(stream, formats=_FORMATS)
            if image.width * image.height > MAX_DECODED_PIXELS:
                raise too_large
            yield image
    except (BadRow, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRow("broken image", f"{name} is none of {', '.join(_FORMATS)}. Save it as one of those") from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise BadRow("broken image", f"{name} is damaged ({error}). Copy or save it again") from None


def _from_cmyk(image: Image.Image) -> Image.Image:
    """Inks have no colour without their profile. Where there is none, Pillow's plain formula stands in."""
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            inks, screen = BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which leaves a white picture."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = np.inf
    # 32-bit files do not say where white is, so it is the first usual level that holds them.
    brightest = float(values[np.isfinite(values)].max(initial=0))
    levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((level for level in levels if brightest <= level), brightest)
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
