"""Decodes pictures as people have them into upright RGB, as a viewer would show them on white."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from engine.errors import RequestError
from engine.scheduling.stages import PICTURES, Use, need, room

Size = tuple[int, int]
"""Width, then height."""

MAX_BYTES = 64 << 20
MAX_PIXELS = 70_000_000
MAX_JPEG_PIXELS = 160_000_000
"""Higher, since a JPEG can be decoded straight to a fraction of its size."""
_LARGE_PIXELS = 1 << 22
"""A larger picture is reduced by a whole factor as it is decoded, or right after."""
_DETAIL = 1.5
"""What is left then is still this many times the size that the model sees."""
_STRIP_PIXELS = 1 << 18
PIXEL_BYTES = 4
"""Pillow keeps RGB in four."""
_DECODING_BYTES = {"WEBP": 17, "AVIF": 16, "JPEG2000": 28, "TIFF": 12, "GIF": 6}
"""For each pixel, where a format takes more than the picture itself."""
_COEFFICIENT_BYTES = 2
"""A progressive JPEG holds one for each sample, at whatever scale it is decoded."""
_CONVERTING_BYTES = 16
_EXIF_CHUNK = b"eXIf"

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO", "TGA")
"""Not everything that Pillow opens: for some formats it would run another program."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
"""The orientations that swap width and height."""
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG."


class Picture:
    """A picture whose header has been read and checked."""

    def __init__(self, source: bytes | Image.Image) -> None:
        with _reading():
            self._image = image = _open(source) if isinstance(source, bytes) else source
            if image.width == 0 or image.height == 0:
                raise RequestError("it has no pixels.")
            if image.width * image.height > (MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS):
                raise RequestError(f"it is {image.width} x {image.height}; {_TOO_LARGE}")
            if image.format == "PNG" and isinstance(source, bytes) and (exif := _png_exif(source)):
                image.info["exif"] = exif
            orientation = _orientation(image)
        self._turn = _TURNS.get(orientation) if isinstance(orientation, int) else None
        self.size: Size = (image.height, image.width) if orientation in _SIDEWAYS else image.size
        """When upright."""
        self.cutting_bytes = 0
        """What its reader will need next. It is asked for together with the rest, so nobody waits holding pixels."""

    def decode(self, longest_side: int) -> Image.Image:
        """A large picture comes out smaller than `size`, but still with more detail than `longest_side`."""
        image, factor = self._image, 1
        with _reading():
            if image.width * image.height > _LARGE_PIXELS:
                scale = _DETAIL * longest_side / max(image.size)
                image.draft(None, (int(image.width * scale) + 1, int(image.height * scale) + 1))
                factor = max(int(max(image.size) / (_DETAIL * longest_side)), 1)
            # Deep greys are scaled by their brightest pixel, which no strip knows.
            is_deep = image.mode.startswith(("I", "F"))
            in_strips = not is_deep and (factor > 1 or not _is_rgb(image))
            self._wait_for_memory(longest_side, factor if in_strips else None)
            image.load()
            image = _reduced(image, factor) if in_strips else _to_rgb(image)
            return image if self._turn is None else image.transpose(self._turn)

    def _wait_for_memory(self, longest_side: int, factor: int | None) -> None:
        """`factor` is that of `_reduced`, if it will be called."""
        image, (width, height) = self._image, self.size
        pixels = image.width * image.height
        decoding = _DECODING_BYTES.get(image.format or "", PIXEL_BYTES)
        if not (factor or _is_rgb(image)):
            decoding += _CONVERTING_BYTES
        coefficients = len(image.getbands()) * _COEFFICIENT_BYTES if image.info.get("progressive") else 0
        copies = [step for step in (factor, self._turn) if step is not None]
        narrowing = min(longest_side * (factor or 1) / max(image.size), 1)  # Resizing takes one side at a time.
        copied = (len(copies) + narrowing) * pixels / (factor or 1) ** 2
        fixed = self.cutting_bytes + (min(pixels, _STRIP_PIXELS) * _CONVERTING_BYTES if factor else 0)
        nbytes = fixed + pixels * decoding + width * height * coefficients + int(copied) * PIXEL_BYTES
        # A smaller picture may not be reduced, so all its copies count in full.
        affordable = max(room() - fixed, 0) / (decoding + coefficients + (len(copies) + 1) * PIXEL_BYTES)
        megapixels = min(affordable, width * height) // 100_000 / 10
        fix = f"Send at most {megapixels} megapixels or a baseline JPEG, or lower max_pixels."
        need(nbytes, Use(f"decoding its {width} x {height} pixels", fix, lane=PICTURES))


def _open(data: bytes) -> Image.Image:
    if not data:
        raise RequestError("it is empty.")
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])


def _orientation(image: Image.Image) -> object:
    """None if the EXIF cannot be read: viewers show the pixels all the same."""
    if image.format == "TIFF":  # Pillow turns it itself.
        return None
    with suppress(Exception):
        # Not a PNG's own method, which decodes every pixel in case the EXIF follows them.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        return exif.get(ExifTags.Base.Orientation)
    return None


def _png_exif(data: bytes) -> bytes | None:
    chunk, checksum_bytes = struct.Struct(">I4s"), 4
    start = len(b"\x89PNG\r\n\x1a\n")
    last = data.rfind(_EXIF_CHUNK)
    while start < last:
        length, kind = chunk.unpack_from(data, start)
        start += chunk.size
        if kind == _EXIF_CHUNK:
            return data[start : start + length]
        start += length + checksum_bytes
    return None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"it has too many pixels; {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise RequestError(f"it is not a picture in one of these formats: {', '.join(FORMATS)}.") from None
    except Exception as error:  # On damaged data, Pillow's decoders raise errors of almost any type.
        raise RequestError(f"it is damaged or cut short ({error}).") from error


def _is_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """In RGB. A strip at a time, since converting makes several copies."""
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = factor * max(_STRIP_PIXELS // (image.width * factor), 1)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(_to_rgb(strip).reduce(factor), (0, top // factor))
    return small


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # Editors leave a picture's old RGB profile behind, which says nothing about inks.
        if inks.profile.xcolor_space == "CMYK":
            return ImageCms.applyTransform(image, ImageCms.buildTransform(inks, screen, "CMYK", "RGB")) or image
    if image.has_transparency_data:
        return on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which leaves nearly all of them white."""
    levels = np.nan_to_num(np.asarray(image, np.float32))
    # Only 16-bit modes say what white is. For the others, it is the first usual value that no pixel exceeds.
    peak = float(levels.max())
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if peak <= white), peak)
    grey = (levels * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[levels == clear] = 255
    return Image.fromarray(grey)
