"""Draws the results of sharing.py as an SVG bar chart: `chart.py RESULTS.json TITLE >chart.svg`."""

import argparse
import json
import math
from html import escape
from pathlib import Path

WIDTH, LABEL_WIDTH, VALUE_WIDTH = 720, 250, 80
TOP, ROW_HEIGHT, BAR_HEIGHT = 56, 30, 18


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def chart(title: str, latencies: dict[str, float]) -> str:
    """The scale is logarithmic, since plain MPS can be hundreds of times slower than the rest."""
    # An axis that began just under the least value would shrink its bar to nothing.
    lowest = math.floor(math.log10(min(latencies.values()) / 2))
    highest = math.ceil(math.log10(max(latencies.values())))
    decade = (WIDTH - LABEL_WIDTH - VALUE_WIDTH) / (highest - lowest)
    bottom = TOP + ROW_HEIGHT * len(latencies)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" fill="white"/>',
        text(16, 28, f"A service's p99 latency beside four batch jobs: {title}"),
    ]
    for power in range(lowest, highest + 1):
        x = LABEL_WIDTH + decade * (power - lowest)
        parts.append(f'<path d="M{x:.0f} {TOP - 8}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x, bottom + 18, f"{10.0**power:g} ms", "middle"))
    for position, (name, milliseconds) in enumerate(latencies.items()):
        y = TOP + ROW_HEIGHT * position
        length = decade * (math.log10(milliseconds) - lowest)
        size = f'width="{length:.0f}" height="{BAR_HEIGHT}"'
        parts.append(f'<rect x="{LABEL_WIDTH}" y="{y}" {size} fill="#3b7dd8"/>')
        parts.append(text(LABEL_WIDTH - 10, y + 14, name, "end"))
        parts.append(text(LABEL_WIDTH + length + 8, y + 14, f"{milliseconds:.4g} ms"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="14" fill="#222">'
    )
    return "\n".join([head, *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from sharing.py --json")
    parser.add_argument("title", help="such as the card's name")
    settings = parser.parse_args()
    rows = json.loads(settings.results.read_text())
    print(chart(settings.title, {row["row"]: round(row["p99_ms"], 1) for row in rows}))


if __name__ == "__main__":
    main()
