"""Draws speed ratios as an SVG bar chart on a logarithmic axis. Its white ground keeps it legible on dark pages."""

import math
from html import escape

ROW, HEADING, LETTER, PLOT, MARGIN = 22, 30, 7, 440, 16
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def bar_chart(groups: dict[str, dict[str, float]]) -> str:
    """Each group has a heading, and ratios by name. Bars start at 1, so that a loss points left."""
    bars = [bar for group in groups.values() for bar in group.items()]
    low = math.log(min(1, *[ratio for _, ratio in bars]) / 1.1)
    high = math.log(max(2, *[ratio for _, ratio in bars]) * 1.5)
    labels = 2 * MARGIN + LETTER * max(len(name) for name, _ in bars)
    width, bottom = labels + PLOT + MARGIN, HEADING * len(groups) + ROW * len(bars)

    def x(ratio: float) -> float:
        return round(labels + PLOT * (math.log(ratio) - low) / (high - low), 1)

    def text(left: float, top: float, anchor: str, words: str, more: str = "") -> str:
        return f'<text x="{left:g}" y="{top}" text-anchor="{anchor}" fill="#222"{more}>{escape(words)}</text>'

    ticks = [tick for tick in TICKS if low <= math.log(tick) <= high]
    parts, top = [f'<rect width="{width}" height="{bottom + 30}" rx="6" fill="white"/>'], 0
    for heading, group in groups.items():
        top += HEADING
        parts.append(text(MARGIN, top - 9, "start", heading, ' font-weight="bold"'))
        for tick in ticks:
            colour = "#222" if tick == 1 else "#ddd"
            parts.append(f'<path d="M{x(tick)} {top - 3}v{ROW * len(group)}" stroke="{colour}"/>')
        for name, ratio in group.items():
            left, right = sorted((x(1), x(ratio)))
            colour, figure = "#2a6f97" if ratio >= 1 else "#c8553d", f"{ratio:.{2 if ratio < 2 else 1}f}x"
            parts.append(f'<rect x="{left}" y="{top}" width="{right - left:.1f}" height="{ROW - 7}" fill="{colour}"/>')
            parts += [text(labels - 8, top + 12, "end", name), text(right + 5, top + 12, "start", figure)]
            top += ROW
    parts += [text(x(tick), bottom + 16, "middle", f"{tick}x") for tick in ticks]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', *parts, "</svg>\n"])
