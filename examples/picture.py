"""Draws rows of patches, each under its caption."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw

_ZOOM = 2
_GAP = 6
_CAPTION = 28


def save(rows: dict[str, torch.Tensor], path: Path) -> None:
    count, _, size, _ = next(iter(rows.values())).shape
    side = size * _ZOOM
    width, height = count * (side + _GAP) + _GAP, len(rows) * (_CAPTION + side) + _GAP
    sheet = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(sheet)
    for row, (caption, patches) in enumerate(rows.items()):
        top = row * (_CAPTION + side)
        pen.text((_GAP, top + _GAP), caption, fill="black", font_size=16)
        for column, patch in enumerate(patches):
            tile = _to_image(patch).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(tile, (_GAP + column * (side + _GAP), top + _CAPTION))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _to_image(patch: torch.Tensor) -> Image.Image:
    return Image.fromarray((patch.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())
