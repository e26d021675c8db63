"""Counting shapes in pictures that are drawn here. configs/shapes.yaml trains on them.

python configs/tasks/shapes.py FOLDER ROWS    writes the pictures and rows.jsonl, to look at or for another trainer
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

SIDE, CELLS = 384, 4  # pixels, and places for a shape, along each side
COLOURS = {"red": "#d62828", "green": "#2a9d3f", "blue": "#1d4ed8", "yellow": "#f4c20d"}
MOST_COUNTED, MOST_OTHERS = 6, 3


def draw(colour: str, count: int, chance: random.Random) -> Image.Image:
    """So many shapes of this colour, and a few of others."""
    others = chance.choices([name for name in COLOURS if name != colour], k=chance.randint(0, MOST_OTHERS))
    colours, cell = [colour] * count + others, SIDE // CELLS
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    for name, place in zip(colours, chance.sample(range(CELLS**2), len(colours)), strict=True):
        radius = chance.randint(cell // 4, cell // 3)
        room = cell // 2 - radius - 4
        x, y = (cell * along + cell // 2 + chance.randint(-room, room) for along in divmod(place, CELLS))
        if corners := chance.choice([0, 3, 4]):
            pen.regular_polygon((x, y, radius), corners, fill=COLOURS[name])
        else:
            pen.circle((x, y), radius, fill=COLOURS[name])
    return picture


def count_shapes(index: int, seed: int, shuffled: bool = False) -> dict[str, Any]:
    """The answers take turns, so the best constant one is right for a sixth of the rows.

    With `shuffled`, a row's picture is that of a random other row.
    """
    chance = random.Random(seed)
    colour, count = chance.choice(list(COLOURS)), 1 + index % MOST_COUNTED
    shown = (chance.choice(list(COLOURS)), chance.randint(1, MOST_COUNTED)) if shuffled else (colour, count)
    question = f"How many {colour} shapes are in the picture? Answer with a number."
    return {"image": draw(*shown, chance), "prompt": question, "answer": count}


def write(folder: Path, rows: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file:
        for index in range(rows):
            row = count_shapes(index, index)
            row["image"].save(folder / f"{index}.png")
            print(json.dumps(row | {"image": f"{index}.png"}), file=file)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdigit():
        sys.exit(__doc__)
    write(Path(sys.argv[1]), int(sys.argv[2]))
