"""The shared matplotlib style, figure and image-grid layout, and escaping of user text for figures and CSV files."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

from digitlab.console import sanitize_text

# The Okabe-Ito palette, which is colorblind-safe.
COLORS = BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GRAY = "#777777"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": ["DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=COLORS),
    "legend.frameon": False,
    "figure.dpi": 100,
    "figure.facecolor": "white",
}
_MAX_LABEL_LENGTH = 14
_GRID_BACKGROUND = 244, 246, 250  # off-white, so that images with a white background have a visible edge
_fallback_fonts: list[str] = []


@contextlib.contextmanager
def create_figure(
    path: Path, title: str, size: tuple[float, float], column_count: int = 1, margins: tuple[float, float] = (0.9, 0.6)
) -> Iterator[list[Axes]]:
    """Yields a row of axes, then saves the figure to `path`. `margins` are each panel's left and bottom, in inches.

    Margins are explicit because automatic layout renders the figure twice.
    """
    with matplotlib.rc_context(STYLE):
        (width, height), (left, bottom) = size, margins
        figure = Figure(size)
        figure.suptitle(format_label(title, 140), y=1 - 0.15 / height, fontsize=12)
        panel_width = (width - 0.25) / column_count
        boxes = [
            (index * panel_width + left, bottom, panel_width - left, height - bottom - 0.75)
            for index in range(column_count)
        ]
        yield [figure.add_axes(tuple(np.divide(box, size * 2))) for box in boxes]
        save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    if _fallback_fonts:
        for text in figure.findobj(matplotlib.text.Text):
            text.set_fontfamily([*STYLE["font.family"], *_fallback_fonts])
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(path, "PNG", compress_level=2)


def format_label(value: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncates to `max_length`. Text with a glyph that no installed font has is transliterated to ASCII."""
    text = sanitize_text(str(value))
    if not all(character.isascii() or _find_font(character) for character in text):
        from anyascii import anyascii

        text = anyascii(text).strip() or " ".join(f"U+{ord(character):04X}" for character in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-(max_length // 2 - 1) :]}"


def format_class_names(classes: Sequence[object]) -> list[str]:
    """Unique labels: classes whose formatted names collide get their index as a suffix."""
    names = [format_label(name) for name in classes]
    return [f"{name}#{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]


@functools.cache
def _find_font(character: str) -> bool:
    """Whether an installed font has `character`. Registers that font as a fallback."""
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: entry.name not in STYLE["font.family"]):
        is_regular = entry.style == "normal" and entry.weight == 400 and not entry.name.startswith("Last Resort")
        if is_regular and font_manager.get_font(entry.fname).get_char_index(ord(character)):
            if entry.name not in (*STYLE["font.family"], *_fallback_fonts):
                _fallback_fonts.append(entry.name)
            return True
    return False


def set_class_ticks(axis: matplotlib.axis.Axis, classes: Sequence[object]) -> None:
    """Labels at most 64 classes, rotated by 90 degrees if they would overlap."""
    ticks = range(0, len(classes), math.ceil(len(classes) / 64))
    names = format_class_names(classes)[:: ticks.step]
    is_rotated = isinstance(axis, matplotlib.axis.XAxis) and max(map(_compute_text_width, names)) > 2
    axis.set_ticks(list(ticks), names, rotation=90 if is_rotated else 0, fontsize=9 if len(classes) <= 20 else 7.5)


def _compute_text_width(text: str) -> int:
    return sum(1 if character.isascii() else 2 for character in text)


def clip_axis_at_one(axes: Axes) -> None:
    """For a y axis of fractions: limits the range and the ticks to 1."""
    low, high = axes.get_ylim()
    if high > 1:
        low = min(low, 0.99)
        axes.set_ylim(low, 1 + 0.02 * (1 - low))
        axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= 1 + 1e-9])


def compute_label_margin(classes: Sequence[object]) -> float:
    """Inches that an axis needs for these class names and its own label."""
    return 0.55 + 0.075 * max(map(len, format_class_names(classes)))


def draw_image_grid(
    path: Path,
    title: str,
    rows: Sequence[Sequence[np.ndarray]],
    captions: Sequence[Sequence[str]] = (),
    row_names: Sequence[str] = (),
    axis_labels: tuple[str, str] = ("", ""),
    image_inches: float | None = None,
) -> None:
    """Draws rows of uint8 images as one mosaic, because a subplot per image would take seconds."""
    column_count = max([1, *map(len, rows)])
    image_height, image_width = next((image.shape[:2] for row in rows for image in row), (1, 1))
    caption_length = max((len(line) for row in captions for caption in row for line in caption.splitlines()), default=0)
    caption_line_count = max((caption.count("\n") + 1 for row in captions for caption in row), default=0)
    image_inches = image_inches or (0.7 if captions else 0.45)
    cell_width = math.ceil(image_width * max(1.1, 0.076 * caption_length / image_inches))
    cell_height = math.ceil(image_height * (1.1 + 0.16 * caption_line_count / image_inches))
    mosaic = np.full((max(len(rows), 1) * cell_height, column_count * cell_width, 3), _GRID_BACKGROUND, np.uint8)
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            start = x * cell_width + (cell_width - image_width) // 2
            mosaic[y * cell_height : y * cell_height + image_height, start : start + image_width] = np.atleast_3d(image)
    left = 0.5 + 0.075 * max(map(len, row_names), default=0)
    height, width = np.array(mosaic.shape[:2]) * image_inches / image_width
    size = max(width + left + 0.25, 0.095 * len(title), 0.075 * len(axis_labels[0]) + left), height + 1.15
    with create_figure(path, title, size, margins=(left, 0.4)) as (axes,):
        axes.imshow(mosaic, interpolation="nearest" if image_width <= 64 else "auto")
        axes.set(
            xticks=[], xlabel=axis_labels[0] if rows else "", ylabel=axis_labels[1] if rows else "", frame_on=False
        )
        axes.set_yticks(np.arange(len(row_names)) * cell_height + image_height / 2, row_names)
        axes.tick_params(length=0)
        for y, row_captions in enumerate(captions):
            for x, caption in enumerate(row_captions):
                anchor = (x + 0.5) * cell_width, y * cell_height + image_height * 1.03
                axes.text(*anchor, caption, ha="center", va="top", fontsize=8)


def chunk_rows(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


def format_csv(table: pd.DataFrame) -> str:
    """Prevents CSV formula injection: a text cell that starts like a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-].", cell, re.DOTALL)
        return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][\d.]+", cell) else cell

    text_columns = {name: column.map(escape_formula) for name, column in table.items() if column.dtype.kind == "O"}
    return table.assign(**text_columns).to_csv(index=False, float_format="%.6g", lineterminator="\n")


def save_table(path: Path, table: pd.DataFrame) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(format_csv(table), "utf-8")
