"""Read what a trace's requests share: their hash_ids, the size of a block, and their sessions."""

import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError
from perfmodel.tasks.serving.replay.prefixes import HASH_BYTES, Prefixes, from_hashes

HASHES = "hash_ids"
_SESSIONS = ("session_id", "conversation_id")
_CHAIN = ("chat_id", "parent_chat_id")  # Qwen-Bailian's: each turn's id, and that of the one before
_PUBLIC_BLOCKS = (512, 16)  # Mooncake's and Qwen-Bailian's
_STRAYS = 0.01  # of the requests, whose hashes may disagree with their lengths
_HASH = re.compile(r"[^\s,;|'\"\[\]()]+")


def packed(ids: Any) -> bytes | str:
    """Return a list of hashes as bytes, which compare as the lists do; and else its text."""
    try:
        return array("q", map(hash, ids)).tobytes() if isinstance(ids, list) else str(ids)
    except TypeError:
        return str(ids)


def columns_read(table: pd.DataFrame) -> tuple[str, ...]:
    sessions = [name for name in _SESSIONS if name in table]
    return HASHES, *(sessions[:1] or (_CHAIN if set(_CHAIN) <= set(table.columns) else ()))


def read_prefixes(
    path: Path, table: pd.DataFrame, inputs: Array, block_tokens: int | None
) -> tuple[Prefixes | None, str]:
    """Return the prefixes of a table's requests, and a note if their block's size is in doubt."""
    hashes = [_cell(path, row, cell) for row, cell in table[HASHES].items()]
    counts = np.fromiter(map(len, hashes), np.int64, len(hashes)) // HASH_BYTES
    if not counts.any():
        return None, f"{HASHES} is empty, so nothing is cached"
    size, note = _block_tokens(path, inputs[counts > 0], counts[counts > 0], block_tokens)
    return from_hashes(hashes, inputs, size, _sessions(table)), note


def _cell(path: Path, row: Any, cell: Any) -> bytes:
    """In a CSV file a list is text, with or without its brackets."""
    if isinstance(cell, bytes):
        return cell
    if pd.isna(cell):
        return b""
    text = f"{cell:.0f}" if isinstance(cell, float) else str(cell)
    if re.search(r"\.\.\.|\{|.\[", text):
        raise ConfigError(
            f"{path}: request {row + 1}: {HASHES} = {text[:40]}: must be one whole list of ids"
        )
    return array("q", map(hash, _HASH.findall(text))).tobytes()


def _block_tokens(path: Path, inputs: Array, counts: Array, given: int | None) -> tuple[int, str]:
    """A prompt has a hash for each full block, and perhaps for a last that is not full."""
    above = np.quantile(inputs / (counts + 1), 1 - _STRAYS, method="nearest")
    below = np.quantile(inputs / np.maximum(counts - 1, 1e-9), _STRAYS, method="nearest")
    if given is not None:
        if given >= below:
            raise ConfigError(
                f"trace_block_size = {given}: the prompts of {path} have too many {HASHES} for "
                f"that; it must be under {below:.4g}"
            )
        return given, ""
    sizes = range(int(above) + 1, int(np.ceil(min(below, 2 * inputs.max() + 512))))
    if not sizes:
        raise ConfigError(
            f"{path}: no one size of block suits the number of {HASHES} and the prompts' lengths; "
            "give trace_block_size, the tokens that a hash stands for"
        )
    likeliest = (*_PUBLIC_BLOCKS, *(2**n for n in range(41)))
    nearest = min(max(round(float(np.median(inputs / counts))), sizes[0]), sizes[-1])
    size = next((each for each in likeliest if each in sizes), nearest)
    if sizes[-1] <= 1.1 * sizes[0]:
        return size, ""
    return size, f"a hash is taken to stand for {size} tokens; if not, set trace_block_size"


def _sessions(table: pd.DataFrame) -> Array | None:
    """Return each request's conversation, if the trace says. A blank is one of its own."""
    if not (names := columns_read(table)[1:]):
        return None
    if len(names) == 1:
        codes = pd.factorize(table[names[0]].astype("string"))[0]
        return np.asarray(np.where(codes < 0, len(codes) + np.arange(len(codes)), codes))
    first: dict[Any, int] = {}
    ids, parents = (table[name].tolist() for name in _CHAIN)
    for row, (own, parent) in enumerate(zip(ids, parents, strict=True)):
        first[own] = first.get(parent, row)
    return np.array([first[own] for own in ids])
