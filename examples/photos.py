"""Photographs, and patches cut from them. Images are RGB tensors with values from 0 to 1."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

PATCH = 32
PREVIEW_PATCH = 96
NOISE = 0.1

_HELD_OUT_SHARE = 1 / 3
_MIN_SIDE = 2 * PREVIEW_PATCH
_MAX_SIDE = 1024
_MAX_PHOTOS = 64


def load(folder: Path | None) -> list[torch.Tensor]:
    """The photographs in a folder, or else the two that scikit-learn ships."""
    if folder is None:
        from sklearn.datasets import load_sample_images

        return [_to_tensor(pixels) for pixels in load_sample_images().images]
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")

    photos = []
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() not in Image.registered_extensions():
            continue
        try:
            photos.append(_read(path))
        except (OSError, ValueError) as error:
            print(f"Skipping {path.name}: {error}")
        if len(photos) == _MAX_PHOTOS:
            break
    if not photos:
        raise ValueError(f"{folder} has no image of at least {_MIN_SIDE} x {_MIN_SIDE} pixels")
    return photos


def split(photos: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Cuts each photograph into a part to train on and a strip, at its left, to hold out."""
    training, held_out = [], []
    for photo in photos:
        cut = max(PREVIEW_PATCH, int(photo.shape[-1] * _HELD_OUT_SHARE))
        held_out.append(photo[..., :cut])
        training.append(photo[..., cut:])
    return training, held_out


def sample(
    photos: list[torch.Tensor], count: int, size: int = PATCH
) -> tuple[torch.Tensor, torch.Tensor]:
    """Random square patches, with Gaussian noise and without."""
    patches = []
    for _ in range(count):
        photo = photos[_random_below(len(photos))]
        top, left = (_random_below(side - size + 1) for side in photo.shape[1:])
        patches.append(photo[:, top : top + size, left : left + size])
    clean = torch.stack(patches)
    return clean + NOISE * torch.randn_like(clean), clean


def _read(path: Path) -> torch.Tensor:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    if min(image.size) < _MIN_SIDE:
        raise ValueError(f"{image.width} x {image.height} pixels is too small")
    return _to_tensor(np.asarray(image))


def _to_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels).permute(2, 0, 1).contiguous() / 255


def _random_below(limit: int) -> int:
    return int(torch.randint(limit, ()))
