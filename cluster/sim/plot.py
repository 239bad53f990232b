"""A simulation's rows as bar charts in one SVG file."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

CHARTS = {
    "hit_rate": ("Hit rate", "{:.1%}"),
    "ttft_mean_s": ("Mean TTFT", "{:.3g} s"),
    "ttft_p90_s": ("P90 TTFT", "{:.3g} s"),
    "tbt_p99_s": ("P99 TBT", "{:.3g} s"),
    "capacity_per_s": ("Capacity", "{:.3g}/s"),
    "capacity_sessions": ("Capacity", "{:.0f} sessions"),
}
# In pixels.
ROW = 22
TOP = 64
NAMES = 170
BAR = 170
GAP = 70


def draw(rows: Sequence[Mapping[str, Any]], title: str) -> str:
    charts = {name: chart for name, chart in CHARTS.items() if name in rows[0]}
    parts = ['<rect width="100%" height="100%" fill="white"/>', _text(10, 22, title)]
    parts += [_text(10, TOP + ROW * place, row["policy"]) for place, row in enumerate(rows)]
    for column, (name, (heading, form)) in enumerate(charts.items()):
        left = NAMES + column * (BAR + GAP)
        values = sorted(row[name] for row in rows)
        longest = min(values[-1], 4 * values[len(values) // 2]) or 1  # an overloaded policy would flatten the others
        parts.append(_text(left, TOP - ROW, heading))
        for place, row in enumerate(rows):
            width = BAR * min(row[name] / longest, 1)
            y = TOP + ROW * place
            colour = (
                "#d9480f" if row["policy"].startswith("warmpod") else "#333" if row["policy"] == "ceiling" else "#aaa"
            )
            parts.append(f'<rect x="{left}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>')
            parts.append(_text(left + width + 4, y, form.format(row[name])))
    size = f'width="{NAMES + len(charts) * (BAR + GAP)}" height="{TOP + ROW * len(rows)}"'
    font = 'font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>\n'


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{escape(text)}</text>'
