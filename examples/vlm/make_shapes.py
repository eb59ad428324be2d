"""Writes shapes.jsonl: small pictures of one coloured shape, each with the SVG that it was rendered from."""

import base64
import json
import random
from itertools import product
from pathlib import Path

import resvg_py

ROWS = 200
GRID = 8
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
# Centre and half-width: a large shape in the middle, or a small one in one of nine places.
PLACES = [(4, 4, 3), *((x, y, 2) for x, y in product((2, 4, 6), repeat=2))]


def elements(x: int, y: int, r: int) -> list[str]:
    return [
        f'circle cx="{x}" cy="{y}" r="{r}"',
        f'rect x="{x - r}" y="{y - r}" width="{2 * r}" height="{2 * r}"',
        f'polygon points="{x},{y - r} {x + r},{y + r} {x - r},{y + r}"',
        f'ellipse cx="{x}" cy="{y}" rx="{r}" ry="1"',
    ]


def make_rows() -> list[dict[str, str]]:
    """No two rows are alike, so a test picture is a new combination of a shape, a place and a colour."""
    drawings = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {GRID} {GRID}"><{element} fill="{colour}"/></svg>'
        for place, colour in product(PLACES, COLOURS)
        for element in elements(*place)
    ]
    rows = []
    for svg in random.Random(0).sample(drawings, ROWS):
        png = resvg_py.svg_to_bytes(svg, background="white", skip_system_fonts=True, width=64, height=64)
        rows.append({"image": f"data:image/png;base64,{base64.b64encode(png).decode()}", "svg": svg})
    return rows


if __name__ == "__main__":
    lines = "".join(json.dumps(row) + "\n" for row in make_rows())
    Path(__file__).with_name("shapes.jsonl").write_text(lines, encoding="utf-8")
