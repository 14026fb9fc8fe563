"""A contact sheet of views, as the training loop would build them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from ...errors import UserError
from ...kernels.augment import View
from ...runtime.files import replacing
from ...training.feed import Feed

COLUMNS, DRAWS = 8, 3
SMALLEST_TILE, GAP, MARGIN_LEFT, MARGIN_TOP = 128, 4, 72, 24  # pixels
SOFTWARE = "onward check"
FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")  # Pillow's own has no accents


def require_replaceable(path: Path) -> None:
    try:
        with Image.open(path) as earlier:
            ours = earlier.info.get("Software") == SOFTWARE
    except OSError:
        ours = not path.exists()
    if not ours:
        raise UserError(f"{path} was not drawn by `onward check`: name another file with --picture")


def draw_views(path: Path, feed: Feed, views: Mapping[str, View], class_names: Sequence[str], seed: int) -> None:
    """A column for each image. A view that is random has a row for each of several draws."""
    rows = [name for name in views for _ in range(1 if name == "test" else DRAWS)]
    samples = feed.samples[np.linspace(0, len(feed.samples) - 1, COLUMNS).round().astype(int)]
    images, _ = next(feed.batches(samples[None], [views[name] for name in rows], [seed]))
    colours = images.cpu().float().movedim(1, -1) * torch.tensor(feed.data.std) + torch.tensor(feed.data.mean)
    tiles = (255 * colours).round().clamp(0, 255).byte().numpy()

    side = feed.data.image_size * max(1, SMALLEST_TILE // feed.data.image_size)
    pitch = side + GAP
    sheet = Image.new("RGB", (MARGIN_LEFT + COLUMNS * pitch, MARGIN_TOP + len(rows) * pitch), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(FONT, 13)
    for column, label in enumerate(feed.labels[samples]):
        pen.text((MARGIN_LEFT + column * pitch, GAP), class_names[label][: side // 8], "black", font)
    for row, name in enumerate(rows):
        pen.text((GAP, MARGIN_TOP + row * pitch + side // 2), name, "black", font, anchor="lm")
        for column in range(COLUMNS):
            tile = Image.fromarray(tiles[row * COLUMNS + column]).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(tile, (MARGIN_LEFT + column * pitch, MARGIN_TOP + row * pitch))
    notes = PngInfo()
    notes.add_text("Software", SOFTWARE)
    with replacing(path) as file:
        sheet.save(file, "PNG", pnginfo=notes)
