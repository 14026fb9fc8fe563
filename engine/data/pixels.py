"""Any Pillow image as a viewer shows it: upright, RGB, and with 8 bits a channel."""

import io
import re
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
FULL_DEPTH = 16
# JPEG, GIF, BMP, WebP, and a PNG whose header gives up to 8 bits. Matching is far cheaper than opening an image.
SHALLOW_FILE = re.compile(rb"\xff\xd8|GIF8|BM|RIFF|\x89PNG.{20}[\x01-\x08]", re.DOTALL)
# Of 16-bit colour Pillow keeps the high bytes. Told that the bytes lie the other way round, it keeps the low ones.
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def to_rgb(open_image: Callable[[], Image.Image], bit_depth: int = FULL_DEPTH) -> Image.Image:
    """Transparent pixels are laid on white. `bit_depth` is how many bits of a 16-bit image hold data."""
    image = open_image()
    if is_deep(image):
        # `convert` would clip 16-bit values at 255 and turn the picture white.
        values, alpha = deep_values(image, open_image)
        image = Image.fromarray(np.minimum(values >> (bit_depth - 8), 255).astype(np.uint8))
        if alpha is not None:
            image.putalpha(alpha)
    else:
        upright(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    ImageOps.exif_transpose(image, in_place=True)
    return image


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not yet decoded has more than 8 bits a channel."""
    return image.mode.startswith(("I", "F")) or deep_colour(image) is not None


def is_deep_file(contents: bytes) -> bool:
    if SHALLOW_FILE.match(contents):
        return False
    try:
        return is_deep(Image.open(io.BytesIO(contents)))
    except Exception:  # decoding reports it
        return False


def deep_colour(image: Image.Image) -> re.Match[str] | None:
    if getattr(image, "format", None) not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return None
    return DEEP_COLOUR.fullmatch(tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0])


def deep_values(image: Image.Image, open_again: Callable[[], Image.Image]) -> tuple[np.ndarray, Image.Image | None]:
    """All 16 bits of the gray or colour values, and the transparency if there is any."""
    layout = deep_colour(image)
    values = np.asarray(upright(image))
    if layout is None:
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("floating-point or 32-bit pixels have no standard range; save it with 8 or 16 bits")
        return values, None
    channels, order = layout.groups()
    is_big_endian = order == "B" or (order == "N" and not np.little_endian)
    swapped = "RGBA" if channels == "LA" else f"{channels};16{'L' if is_big_endian else 'B'}"
    again = open_again()
    again.tile = [  # type: ignore[attr-defined]
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
        for tile in again.tile  # type: ignore[attr-defined]
    ]
    low = np.asarray(upright(again))[..., [1, 1, 1] if channels == "LA" else [0, 1, 2]]
    return values[..., :3].astype(np.uint16) << 8 | low, image.getchannel("A") if image.mode == "RGBA" else None
