"""Opens media in every supported release of PyAV, which is an optional package."""

import struct
from contextlib import suppress
from typing import Any, cast

from packaging.version import Version
from PIL import Image, ImageOps

from engine.media.pictures import on_white

TAKES_ANY_METADATA = Version("19")
"""Earlier releases fail on a title that is not UTF-8, unless they are given an argument that this one refuses."""


def open_media(source: Any, **options: Any) -> Any:
    import av

    if Version(av.__version__) < TAKES_ANY_METADATA:
        options["metadata_errors"] = "ignore"
    return av.open(source, "r", **options)


def upright(frame: Any) -> Image.Image:
    """A video's frame as a player shows it. Its `rotation` is what remains after a flip from top to bottom."""
    image = _opaque(frame)
    return (ImageOps.flip(image) if _is_mirrored(frame) else image).rotate(frame.rotation, expand=True)


def _opaque(frame: Any) -> Image.Image:
    """On white, like a picture that is sent whole."""
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        return on_white(Image.fromarray(frame.to_ndarray(format="rgba")))
    image: Image.Image = frame.to_image()
    return image


def _is_mirrored(frame: Any) -> bool:
    """As a phone's front camera may record."""
    from av.sidedata.sidedata import SideDataContainer, Type

    # Early releases fail on kinds of side data that they do not know, and their `frame.side_data` makes a cycle.
    with suppress(KeyError, ValueError):
        matrix = cast(Any, SideDataContainer)(frame)[Type.DISPLAYMATRIX]
        a, b, _, c, d = struct.unpack_from("5i", matrix)
        return bool(a * d < b * c)
    return False
