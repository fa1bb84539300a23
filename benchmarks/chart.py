"""Draws docs/speed.svg from the first table of docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"genq, through Redis": "#2563eb", "vLLM": "#f59e0b", "ik_llama.cpp": "#9ca3af"}
WIDTH, LABELS, LONGEST_BAR, BAR = 720, 90, 440, 16


def draw(page: str) -> str:
    table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0]
    header, _rule, *lines = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    rows = {name: cells for name, *cells in lines}
    shapes = ['<text x="10" y="20">Output tokens a second, or seconds. A longer bar is faster.</text>']
    y = 36
    for column, workload in enumerate(header[1:]):
        cells = {name: rows[name][column] for name in COLOURS}
        speeds = {name: 1 / float(cell[:-2]) if cell.endswith(" s") else float(cell) for name, cell in cells.items()}
        shapes.append(f'<text x="10" y="{y + 2 * BAR - 3}" font-weight="bold">{workload}</text>')
        for name, colour in COLOURS.items():
            length = round(LONGEST_BAR * speeds[name] / max(speeds.values()))
            shapes.append(f'<rect x="{LABELS}" y="{y}" width="{length}" height="{BAR - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{LABELS + length + 6}" y="{y + BAR - 4}">{cells[name]} · {name}</text>')
            y += BAR
        y += BAR
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "performance.md").read_text()))
