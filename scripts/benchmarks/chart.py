"""The chart of docs/performance.md."""

from html import escape
from math import log10


def bars(microseconds):
    """The cost of a call for each tool, on a log scale."""
    left, decade, height = 130, 110, 30 * len(microseconds) + 60
    parts = [f'<rect width="720" height="{height}" fill="#fff"/>']
    for power in range(-1, 4):
        x = left + (power + 1) * decade
        parts.append(f'<path d="M{x} 8V{height - 48}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{height - 32}" text-anchor="middle">{10.0**power:g}</text>')
    for row, (tool, cost) in enumerate(sorted(microseconds.items(), key=lambda pair: pair[1])):
        y, width = 14 + 30 * row, max(2, (log10(cost) + 1) * decade)
        colour = "#1f6feb" if tool == "batch-registry" else "#9aa4af"
        parts.append(f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{escape(tool)}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>')
        parts.append(f'<text x="{left + width + 6:.0f}" y="{y + 15}">{cost:.3g}</text>')
    caption = "microseconds for a call of 2x, two workers (log scale)"
    parts.append(f'<text x="{left + 2 * decade}" y="{height - 10}" text-anchor="middle">{caption}</text>')
    size = f'width="720" height="{height}" font-family="sans-serif" font-size="14"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
