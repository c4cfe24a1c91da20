"""Keep the secrets in users' files out of whatever is printed or saved."""

import re
import reprlib
from functools import lru_cache
from pathlib import PureWindowsPath

HIDDEN = "***"

# "token" ends a secret's name, and `max_tokens` or `token_dispatcher` is none.
_SECRET_NAME = (
    r"(?:passw(?:or)?d|passphrase|secret|credential|authorization|cookie)[\w.-]{0,40}"
    r"|(?:api|access|private|account|license|wandb|auth|ssh)[_.-]?keys?(?:[_.-]id)?"
    r"|(?<!per[_-])(?<!first[_-])token|(?<![a-z])(?:auth|pass|pwd|sig|signature)|(?-i:_KEY)"
)
_VALUE = r"""(?:"[^"\n]{0,999}"|'[^'\n]{0,999}'|(?:bearer |basic )?[^\s,;&}]+)"""
_SECRETS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<kept>://)[^\s/]{1,999}(?=@)",  # a URL's user and password
        r"(?P<kept>://[^\s?/:]{1,255}:)(?!\d+/)[^\s@]{1,999}(?=@)",  # a password with a slash
        r"(?P<kept>://[^\s?]{1,999}\?)[^\s'\"]+",  # a URL's query, which may be signed
        rf"(?P<kept>(?:{_SECRET_NAME})(?: ?= ?|['\"]: ?)){_VALUE}",
        rf"(?P<kept>--[\w.-]{{0,60}}?(?:{_SECRET_NAME}) )(?!-){_VALUE}",
        r"(?P<kept>\bbearer )[\w.~+/=-]{8,}",
        r"(?P<kept>)(?-i:\b(?:hf_|gh[pousr]_|sk-|glpat-|nvapi-|xox[bp]-)(?=[\w-]{0,99}[A-Z\d])"
        r"[\w-]{20,}|\bAKIA[A-Z\d]{16}\b)",  # tokens that tell their issuer
    )
)
# A number or a few short words, such as 0.9, 5e8, FLASH_ATTN, w8a8_int8 or flash_attention_2.
_PIECE = r"(?:[A-Za-z]{1,24}\d{0,3}|[A-Za-z]\d{1,2}[A-Za-z]\d{1,2}|\d{1,3}[A-Za-z]{0,4})"
_PLAIN = re.compile(rf"-?\d[\d.,]{{0,15}}(?:[eE][-+]?\d+)?|{_PIECE}(?:[_.,+-]{_PIECE}){{0,7}}")
# The folders of a path within a sentence. One that is no file's name may have spaces.
_FOLDERS = re.compile(
    r"(?<![\w.:/\\$)%<*-])(?:file://|~\w*|\.\.|[A-Za-z]:|\\)?[/\\]"
    r"(?:(?:[^\s/\\'\",;]{1,255}|[\w-]{1,64}(?: [\w.-]{1,64}){1,3})[/\\])+"
)


def redacted(text: str) -> str:
    """Return a message without the passwords, tokens and signed URLs that it quotes."""
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<kept>{HIDDEN}", text)
    return text


def file_name(path: str) -> str:
    """Return a path without its folders, but for the one that names a config.json."""
    parts = PureWindowsPath(redacted(path)).parts  # which splits at either slash
    return "/".join(parts[-2:] if parts[-1:] == ("config.json",) else parts[-1:])


@lru_cache(2**12)
def publishable(text: str) -> str:
    """Return text without its secrets, or the folders that tell of the user's machine."""
    return _FOLDERS.sub("", redacted(text))


@lru_cache(2**12)
def is_secret(name: str) -> bool:
    """Say whether a flag, a key or a variable is named as secrets are."""
    return bool(re.search(rf"(?:{_SECRET_NAME})$", name[-100:], re.IGNORECASE))


def shown(name: str, value: object) -> str:
    """Return the value of a setting that we do not know, if it is a number or a plain word.

    Anything else may hold a secret, whatever it is called.
    """
    is_plain = isinstance(value, str | int | float) and _PLAIN.fullmatch(str(value))
    return str(value) if is_plain and not is_secret(name) else "..."


def quoted(name: str, value: object) -> str:
    """Return a value as an error quotes it: redacted first, since a cut secret is not found."""
    if is_secret(name):
        return HIDDEN
    if isinstance(value, dict):
        return "{...}"
    if isinstance(value, list | tuple) and not all(isinstance(x, int | float) for x in value):
        return "[...]"
    return reprlib.repr(redacted(value[:2000]) if isinstance(value, str) else value)
