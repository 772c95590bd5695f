"""Draws speed ratios as an SVG bar chart on a logarithmic axis."""

import math
from html import escape

ROW, LABELS, PLOT, MARGIN = 22, 190, 480, 50
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def bar_chart(ratios: dict[str, float]) -> str:
    """Bars start at 1, which is stock JAX's speed, so that a loss points left."""
    low = math.log(min(1, *ratios.values()) / 1.3)
    high = math.log(max(2, *ratios.values()) * 1.5)
    width, bottom = LABELS + PLOT + 20, MARGIN + ROW * len(ratios)

    def x(ratio: float) -> float:
        return round(LABELS + PLOT * (math.log(ratio) - low) / (high - low), 1)

    def text(left: float, top: float, anchor: str, words: str) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="#222">{escape(words)}</text>'

    parts = [
        f'<rect width="{width}" height="{bottom + 30}" fill="white"/>',
        text(width / 2, 26, "middle", "Steady speed of Keel, as a multiple of stock XLA:CPU's"),
    ]
    for tick in TICKS:
        if low <= math.log(tick) <= high:
            colour = "#222" if tick == 1 else "#ddd"
            parts.append(f'<path d="M{x(tick)} {MARGIN - 6}V{bottom}" stroke="{colour}"/>')
            parts.append(text(x(tick), bottom + 18, "middle", f"{tick}x"))
    for row, (name, ratio) in enumerate(ratios.items()):
        top = MARGIN + ROW * row
        left, right = sorted((x(1), x(ratio)))
        colour = "#2a6f97" if ratio >= 1 else "#c8553d"
        parts.append(f'<rect x="{left}" y="{top}" width="{right - left:.1f}" height="{ROW - 7}" fill="{colour}"/>')
        parts += [text(LABELS - 8, top + 12, "end", name), text(right + 5, top + 12, "start", f"{ratio:.1f}x")]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', *parts, "</svg>\n"])
