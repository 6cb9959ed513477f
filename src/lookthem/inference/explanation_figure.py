"""Drawing an explanation."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

_PANEL_SIZE, _GAP, _CAPTION_HEIGHT, _TITLE_HEIGHT = 288, 14, 24, 40
_COLUMNS, _MAX_MIXING_PANELS = 3, 4
_POSITIVE_COLOR, _NEGATIVE_COLOR = (230, 40, 30), (30, 100, 230)
_MIXING_COLOR, _QUERY_COLOR = (255, 170, 0), (0, 190, 255)
_MAX_CORRELATION = 0.7  # A mixing map that correlates more with a displayed one adds nothing.
_MIN_VARIATION = 0.05  # The standard deviation over the mean, below which a map is uniform.

Panel = tuple[str, Image.Image]
QueryIndices = tuple[np.ndarray, np.ndarray]
# A layer's index, a query's row and column (None for the mean over the queries), and the map.
MixingMap = tuple[int, tuple[int, int] | None, np.ndarray]


def draw_explanation(
    image: Image.Image,
    title: str,
    evidence: np.ndarray,
    looks: Sequence[np.ndarray],
    query_indices: Sequence[QueryIndices],
) -> Image.Image:
    """Draw the image, its evidence, and the mixing maps that differ from each other."""
    # The model's input is stretched too, so an extreme aspect ratio is limited to 2.
    longest = max(image.size)
    width, height = (max(_PANEL_SIZE // 2, _PANEL_SIZE * side // longest) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    gray = ImageOps.grayscale(image).point(lambda value: 40 + value * 0.6).convert("RGB")

    strength = evidence / (np.abs(evidence).max() or 1)
    heatmap = _overlay(_overlay(gray, strength, _POSITIVE_COLOR), -strength, _NEGATIVE_COLOR)
    panels = [("Image", image), ("Evidence: red for the class, blue against", heatmap)]
    for layer, query, values in select_mixing_maps(looks, query_indices):
        panel = _overlay(gray, (values - values.min()) / np.ptp(values), _MIXING_COLOR)
        if query:
            dx, dy = width / values.shape[1], height / values.shape[0]
            x, y = query[1] * dx, query[0] * dy
            ImageDraw.Draw(panel).rectangle((x, y, x + dx, y + dy), outline=_QUERY_COLOR, width=3)
        subject = "the boxed patch reads" if query else "patches read, on average"
        panels.append((f"Layer {layer + 1} of {len(looks)}: what {subject}", panel))
    return _arrange_panels(title, panels)


def select_mixing_maps(
    looks: Sequence[np.ndarray], query_indices: Sequence[QueryIndices]
) -> list[MixingMap]:
    """Select maps that are neither uniform nor similar to one already selected."""
    selected: list[MixingMap] = []
    for layer, query, values in _iterate_mixing_maps(looks, query_indices):
        if values.std() > _MIN_VARIATION * values.mean() and all(
            np.corrcoef(values.ravel(), other.ravel())[0, 1] < _MAX_CORRELATION
            for _, _, other in selected
            if other.shape == values.shape
        ):
            selected.append((layer, query, values))
    return selected[:_MAX_MIXING_PANELS]


def _iterate_mixing_maps(
    looks: Sequence[np.ndarray], query_indices: Sequence[QueryIndices]
) -> Iterator[MixingMap]:
    """Yield each layer's mean map, last layer first, then each layer's least typical query."""
    # A query's own entry is 0, so it is left out of the mean and filled in from it.
    means = [maps.sum((0, 1)) / (maps > 0).sum((0, 1)).clip(min=1) for maps in looks]
    for layer in reversed(range(len(looks))):
        yield layer, None, means[layer]
    for layer in reversed(range(len(looks))):
        maps, mean, (rows, columns) = looks[layer], means[layer], query_indices[layer]
        gains = maps.sum((2, 3)) / ((maps > 0) * mean).sum((2, 3)).clip(min=1e-30)
        expected = gains[..., None, None] * mean
        maps = np.where(maps > 0, maps, expected)
        i, j = divmod(int(np.square(maps - expected).sum((2, 3)).argmax()), len(columns))
        yield layer, (int(rows[i]), int(columns[j])), maps[i, j]


def _overlay(base: Image.Image, strength: np.ndarray, color: tuple[int, int, int]) -> Image.Image:
    """Tint `base` with `color`, in proportion to a grid of strengths from 0 to 1."""
    mask = Image.fromarray((215 * strength.clip(0, 1)).astype(np.uint8))
    mask = mask.resize(base.size, Image.Resampling.BILINEAR)
    return Image.composite(Image.new("RGB", base.size, color), base, mask)


def _arrange_panels(title: str, panels: Sequence[Panel]) -> Image.Image:
    step_x, step_y = _PANEL_SIZE + _GAP, panels[0][1].height + _CAPTION_HEIGHT + _GAP
    row_count = -(-len(panels) // _COLUMNS)
    column_count = -(-len(panels) // row_count)
    size = (_GAP + step_x * column_count, _TITLE_HEIGHT + step_y * row_count)
    figure = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(figure)
    # Pillow's bundled font has ASCII only.
    title = "".join(c for c in unicodedata.normalize("NFKD", title) if not unicodedata.combining(c))
    title = title.encode("ascii", "backslashreplace").decode()
    draw.text((_GAP, 10), " ".join(title.split()), "black", ImageFont.load_default(20))
    for index, (caption, panel) in enumerate(panels):
        row, column = divmod(index, column_count)
        x, y = _GAP + column * step_x, _TITLE_HEIGHT + row * step_y
        draw.text((x, y + 5), caption, "#333", ImageFont.load_default(12))
        figure.paste(panel, (x, y + _CAPTION_HEIGHT))
    return figure
