"""Find the environment variables that a job's config names with api_key_env, for hostfile.py.

The head node may have neither the trainer's libraries nor PyYAML, so this searches the text and does not parse it.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

_SHIPPED = Path(__file__).absolute().parent.parent
_COMMENT = re.compile(r"(^|\s)#.*")
_KEY_NAME = re.compile(r"""api_key_env["']?\s*[:=]\s*(?:&\S+\s+)?["']?([A-Za-z_]\w*)""", re.ASCII)
_YAML_FILE = re.compile(r""""([^"\n]+\.ya?ml)"|'([^'\n]+\.ya?ml)'|([^\s"',\[\]]+\.ya?ml)\b""")


def _names_in_file(name: str, folder: Path, seen: set[Path]) -> set[str]:
    """Return the api_key_env names in a file and in every YAML file that it mentions, which covers `defaults`."""
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path) and name.startswith("configs/"):
        path = _SHIPPED / name
    if not os.path.isfile(path) or path.resolve() in seen:
        return set()
    seen.add(path.resolve())
    try:
        text = _COMMENT.sub("", path.read_text(encoding="utf-8", errors="replace"))
    except OSError:  # the trainer reports that
        return set()
    names = set(_KEY_NAME.findall(text))
    for double_quoted, single_quoted, bare in _YAML_FILE.findall(text):
        names |= _names_in_file(double_quoted or single_quoted or bare, path.resolve().parent, seen)
    return names


def _key_names(arguments: list[str]) -> set[str]:
    """Return the api_key_env names in the overrides, and in the files given to options such as --config."""
    names: set[str] = set()
    seen: set[Path] = set()
    previous = ""
    for argument in arguments:
        names.update(_KEY_NAME.findall(argument))
        if argument.startswith("--") and "=" in argument:
            names |= _names_in_file(argument.partition("=")[2], Path(), seen)
        elif previous.startswith("--"):
            names |= _names_in_file(argument, Path(), seen)
        previous = argument
    return names
