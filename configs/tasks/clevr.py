"""The row mapping for CLEVR-CoGenT as MMInstruction publishes it, with solutions such as "<answer> yes </answer>"."""

import re
from typing import Any


def plain_answer(row: dict[str, Any]) -> dict[str, Any]:
    return {"answer": re.sub("</?answer>", "", row["solution"]).strip()}
