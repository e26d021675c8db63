"""Write the demo's data, sums of two digits: python demo.py FOLDER"""

import itertools
import json
import random
import sys
from pathlib import Path

HELD_OUT = 16


def make_sum(index: int, seed: int) -> dict[str, object]:
    """A row of a generated source, with larger numbers than the demo's."""
    a, b = random.Random(seed).choices(range(1, 100), k=2)
    return {"prompt": f"What is {a} + {b}?", "answer": a + b}


def write_sums(folder: Path) -> None:
    pairs = list(itertools.product(range(1, 10), repeat=2))
    random.Random(0).shuffle(pairs)
    rows = [json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in pairs]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "validation.jsonl").write_text("".join(rows[:HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(rows[HELD_OUT:]))


if __name__ == "__main__":
    write_sums(Path(sys.argv[1]))
