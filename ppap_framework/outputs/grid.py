"""Rendering rows of images and captions as one image."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..files.images import to_pil
from ..files.paths import escape_surrogates

COLUMN_COUNT = 10
GAP, TITLE_WIDTH, LINE_HEIGHT = 4, 76, 18
MIN_CELL_WIDTH, MAX_CELL_WIDTH = 96, 256
"""A smaller image is enlarged by the largest integer factor that does not exceed `MIN_CELL_WIDTH`."""
FONT_SIZE, MAX_CAPTION_LINES, MAX_TEXT_LENGTH = 13, 3, 120
MISSING_VALUE_COLOR = (0.8, 0.2, 0.6)
SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),  # Linux
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),  # macOS
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf"),  # Windows
)
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Cell = Tensor | str | None
"""A (1 or 3, h, w) image in [0, 1] with NaN for missing values, a caption, or nothing."""


@dataclass(frozen=True)
class Row:
    title: str
    cells: Sequence[Cell]


def render_grid(rows: Sequence[Row], size: tuple[int, int], footer: Sequence[str] = ()) -> Image.Image:
    """Render rows of equal length, wrapped after `COLUMN_COUNT` cells. Empty rows are omitted.

    Args:
        rows: The rows, from top to bottom.
        size: The height and width of the generated images. Every image cell has this aspect ratio.
        footer: Lines of text below the rows.

    Returns:
        An RGB image.
    """
    cell_width = min(size[1] * max(1, MIN_CELL_WIDTH // size[1]), MAX_CELL_WIDTH)
    image_height = max(1, round(cell_width * size[0] / size[1]))
    rows = [row for row in rows if any(cell is not None for cell in row.cells)]
    row_heights = [max(_measure_height(cell, cell_width, image_height) for cell in row.cells) for row in rows]
    cell_count = len(rows[0].cells) if rows else 0
    block_height = sum(row_heights) + GAP * (len(rows) + 2)
    footer_top = max(math.ceil(cell_count / COLUMN_COUNT) * block_height - GAP, GAP)
    footer_widths = [2 * GAP + round(font.getlength(text)) for text, font in map(_select_font, footer)]
    grid_width = max([TITLE_WIDTH + min(cell_count, COLUMN_COUNT) * (cell_width + GAP), *footer_widths])
    canvas = Image.new("RGB", (grid_width, footer_top + len(footer) * LINE_HEIGHT), "white")
    for line_index, line in enumerate(footer):
        _draw_text(canvas, (GAP, footer_top + line_index * LINE_HEIGHT + LINE_HEIGHT // 2 - GAP), line)
    for start in range(0, cell_count, COLUMN_COUNT):
        top = start // COLUMN_COUNT * block_height + GAP
        for row, row_height in zip(rows, row_heights, strict=True):
            _draw_text(canvas, (GAP, top + row_height // 2), row.title)
            for column, cell in enumerate(row.cells[start : start + COLUMN_COUNT]):
                left = TITLE_WIDTH + column * (cell_width + GAP)
                canvas.paste(_render_cell(cell, cell_width, row_height), (left, top))
            top += row_height + GAP
    return canvas


def _measure_height(cell: Cell, width: int, image_height: int) -> int:
    return image_height if isinstance(cell, Tensor) else LINE_HEIGHT * len(_wrap_caption(cell, width))


def _render_cell(cell: Cell, width: int, height: int) -> Image.Image:
    if isinstance(cell, Tensor):
        rgb = cell.where(cell.isfinite(), cell.new_tensor(MISSING_VALUE_COLOR).view(3, 1, 1))
        resampling = Image.Resampling.NEAREST if cell.shape[2] < width else Image.Resampling.LANCZOS
        return to_pil(rgb).resize((width, height), resampling)
    tile = Image.new("RGB", (width, height), "white")
    lines = _wrap_caption(cell, width)
    first_line_center = (height - LINE_HEIGHT * (len(lines) - 1)) // 2
    for line_index, line in enumerate(lines):
        _draw_text(tile, (2, first_line_center + line_index * LINE_HEIGHT), line)
    return tile


def _wrap_caption(caption: str | None, width: int) -> list[str]:
    """Split a caption into the longest lines that fit in `width` pixels."""
    text, font = _select_font(caption or "")
    for line_length in range(max(len(text), 4), 3, -1):
        lines = textwrap.wrap(text, line_length, max_lines=MAX_CAPTION_LINES, placeholder="...")
        if all(font.getlength(line) <= width - GAP for line in lines):
            break
    return lines or [""]


def _draw_text(image: Image.Image, left_center: tuple[int, int], text: str) -> None:
    text, font = _select_font(text)
    ImageDraw.Draw(image).text(left_center, text, "black", font, "lm")


def _select_font(text: str) -> tuple[str, Font]:
    """Select the font with the most glyphs of `text`, and transliterate the other characters to ASCII."""
    text = unicodedata.normalize("NFC", " ".join(escape_surrogates(text).split()))[:MAX_TEXT_LENGTH]
    if text.isascii() and text.isprintable():
        return text, ImageFont.load_default(FONT_SIZE)
    from anyascii import anyascii

    font = max(_load_fonts(), key=lambda font: sum(_has_glyph(font, character) for character in text))
    text = "".join(character if _has_glyph(font, character) else anyascii(character) for character in text)
    return "".join(filter(str.isprintable, text)), font


@cache
def _load_fonts() -> list[Font]:
    fonts = [ImageFont.load_default(FONT_SIZE)]
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, FONT_SIZE))
    return fonts


@cache
def _has_glyph(font: Font, character: str) -> bool:
    """Compare with the font's fallback glyph, which it uses for the noncharacter U+FFFF."""
    return character == " " or bytes(font.getmask(character)) != bytes(font.getmask("\uffff"))
