"""Some frames of a video, side by side in one picture."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

COLUMNS = 12
CELL_HEIGHT = 96
GAP, LEFT, TOP = 4, 64, 24


def sheet_frames(frames: int, given: int) -> list[int]:
    """A run of frames around the end of the given ones, which shows the motion, and then some up to the last."""
    first = max(0, min(given - 2, frames - COLUMNS))
    run = range(first, min(frames, first + COLUMNS // 2))
    return sorted({*run, *torch.linspace(run[-1], frames - 1, COLUMNS // 2 + 1).round().long().tolist()})


def contact_sheet(stills: Tensor, rows: Sequence[str], numbers: Sequence[int], given: int) -> Image.Image:
    """`stills` [rows, columns, 3, H, W] in -1..1, under their frame `numbers`."""
    pixels = stills.nan_to_num().clamp(-1, 1).add(1).mul(127.5).round().byte().permute(0, 1, 3, 4, 2).numpy()
    cell = (round(CELL_HEIGHT * stills.shape[-1] / stills.shape[-2]), CELL_HEIGHT)
    lefts = [LEFT + column * (cell[0] + GAP) for column in range(len(numbers) + 1)]
    tops = [TOP + row * (cell[1] + GAP) for row in range(len(rows) + 1)]
    sheet = Image.new("RGB", (lefts[-1], tops[-1]), "white")
    draw = ImageDraw.Draw(sheet)
    for left, number in zip(lefts, numbers, strict=False):
        label = f"{number} (given)" if number < given else f"frame {number}"
        draw.text((left + cell[0] / 2, TOP / 2), label, "black", anchor="mm", font_size=14)
    for top, label, row in zip(tops, rows, pixels, strict=False):
        draw.text((LEFT / 2, top + cell[1] / 2), label, "black", anchor="mm", font_size=14)
        for left, still in zip(lefts, row, strict=False):
            sheet.paste(Image.fromarray(still).resize(cell, Image.Resampling.BICUBIC), (left, top))
    return sheet
