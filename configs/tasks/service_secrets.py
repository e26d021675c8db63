"""Redacts keys and passwords from the messages and logs of the rewards that call a service."""

import base64
import html
import logging
import re
import threading
import traceback
from urllib.parse import quote, unquote, urlsplit

_PIECE = 6  # any run of this many characters from a secret is redacted
_secret_pieces: set[str] = set()
_secrets_lock = threading.Lock()
_CHARACTER = re.compile(r"(?:\\+u00|\\+x|%(?:25)*)(?P<code>[0-9a-fA-F]{2})|(?P<entity>&#?\w{2,6};)|\\*.", re.DOTALL)
_CLIENT_LOGGERS = [
    "openai._base_client",
    "urllib3.connection",
    "urllib3.connectionpool",
    "urllib3.util.retry",
    "httpx",
    "httpx2",
    "httpcore.http11",
    "httpcore2.http11",
]


def _unescaped(match: re.Match[str]) -> str:
    """Return the character that a match of _CHARACTER stands for, in Python, JSON, a URL or HTML."""
    if match["code"]:
        return chr(int(match["code"], 16))
    if match["entity"]:
        return html.unescape(match["entity"])[-1]
    return match[0][-1]


def _keep_secret(secret: str) -> None:
    """Register a secret, in its plain and escaped spellings, to be redacted from every later message."""
    spellings = {secret, ascii(secret)[1:-1], quote(secret, safe=""), secret.replace(" ", "+")}
    spellings |= {"".join(map(_unescaped, _CHARACTER.finditer(spelling))) for spelling in spellings}
    with _secrets_lock:
        for spelling in filter(None, spellings):
            length = min(_PIECE, len(spelling))
            _secret_pieces.update(spelling[start : start + length] for start in range(len(spelling) - length + 1))
        for name in _CLIENT_LOGGERS:
            logging.getLogger(name).addFilter(_clean_record)


def _keep_url_secret(url: str) -> None:
    """Register the parts of a URL that may be secret: the login, long path segments and query values."""
    parts = urlsplit(url)
    user, password = parts.username or "", parts.password or ""
    secrets = [password or user]  # a user without a password is a token
    if user or password:  # as the Authorization header has them
        login = unquote(f"{user}:{password}")
        secrets += [base64.b64encode(login.encode(codec, "replace")).decode() for codec in ("utf-8", "latin-1")]
    secrets += [word for word in [user, *parts.path.split("/")] if len(word) >= 16]
    for parameter in parts.query.split("&"):
        name, _, value = parameter.partition("=")
        if len(value or name) >= 8 or re.search("key|token|secret|pass|sig|auth", name, re.IGNORECASE):
            secrets.append(value or name)
    for secret in filter(None, secrets):
        _keep_secret(secret)
        _keep_secret(unquote(secret))


def _without_secrets(text: str) -> str:
    """Replace secrets with ***. This matches pieces of them, since a server or a client may have truncated one."""
    with _secrets_lock:
        pieces = set(_secret_pieces)
    lengths = set(map(len, pieces))

    def hide(written: list[str], meant: str) -> str:
        """Search the decoded text `meant`. `written` holds the original spelling of each of its characters."""
        hidden = set[int]()
        for length in lengths:
            for start in range(len(meant) - length + 1):
                if meant[start : start + length] in pieces:
                    hidden.update(range(start, start + length))
        for place in hidden:
            written[place] = "" if place - 1 in hidden else "***"
        return "".join(written)

    if not pieces:
        return text
    characters = list(_CHARACTER.finditer(text[:20_000]))  # an error page may be huge
    text = hide([match[0] for match in characters], "".join(map(_unescaped, characters)))
    return hide(list(text), text)


def _clean_record(record: logging.LogRecord) -> bool:
    """Redact a log record. The HTTP clients log addresses, and headers that they cannot parse."""
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + "".join(traceback.format_exception(*record.exc_info))
    record.msg = _without_secrets(message)
    record.args = ()
    record.exc_info = None
    return True
