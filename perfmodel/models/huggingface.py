"""Read a Hugging Face config.json into the keys of one of perfmodel's model types."""

import difflib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from perfmodel.config import parse
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.models.hf_families import HfFamily, Switches, families

_HYBRIDS = {
    "jamba": "Mamba",
    "nemotron_h": "Mamba",
    "qwen3_next": "linear-attention (gated DeltaNet)",
}

# Keys that change the architecture: refused when set, unless the model's family reads them.
_UNSUPPORTED = {
    "add_cross_attention": "cross-attention in a decoder-only model",
    "attention_chunk_size": "chunked attention",
    "block_configs": "layers of differing shapes",
    "hybrid_override_pattern": "state-space layers",
    "index_topk": "sparse attention",
    "n_routed_experts": "experts in this model_type",
    "num_experts": "experts in this model_type",
    "num_kv_shared_layers": "keys and values shared between layers",
    "num_local_experts": "experts in this model_type",
    "prefix_lm": "a bidirectional prefix",
    "pruned_heads": "pruned heads",
    "use_bidirectional_attention": "bidirectional attention in a language model",
}

# The similarity above which an unread key is taken for a slip: one letter in ten or more.
_MISSPELT = 0.94
MAX_KEYS = 4096


def find_family(model_type: object, origin: str) -> HfFamily:
    name = str(model_type).strip().lower()
    if name in _HYBRIDS:
        raise ConfigError(
            f"{origin}: model_type = '{name}': a hybrid with {_HYBRIDS[name]} layers, which "
            "perfmodel does not model; describe it with register_model"
        )
    if name not in families():
        raise ConfigError(
            f"{origin}: model_type = {reprlib.repr(model_type)}: unknown; "
            f"{suggest(name, families())}; or write the model with a 'type'"
        )
    return families()[name]


def keys_read(family: HfFamily, known: Collection[str]) -> set[str]:
    return {*known, *family.renames, *Switches.model_fields}


def translate(
    config: Mapping[str, Any], family: HfFamily, known: Collection[str], origin: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The `known` keys of the family's type, and how the file spells those that it renames.

    A key under perfmodel's own name wins over the family's spelling of it.
    """
    given = _flatten(config, origin)
    if len(given) > MAX_KEYS:
        raise ConfigError(f"{origin}: more than the limit of {MAX_KEYS} keys; is it a config.json?")
    _refuse_unread(given, keys_read(family, known), origin)
    spellings = {
        own: theirs
        for theirs, own in family.renames.items()
        if given.get(theirs) is not None and given.get(own) is None
    }
    given |= {own: given[theirs] for own, theirs in spellings.items()}
    keys = {key: value for key, value in (family.defaults | given).items() if value is not None}
    switches = parse(Switches, keys, origin)
    try:
        keys = family.adjust(keys, switches)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None
    return {key: keys[key] for key in known if keys.get(key) is not None}, spellings


def _flatten(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Lift the keys of the sections that hold sizes."""
    flat: dict[str, Any] = {}
    for section in ("text_config", "attn_config"):
        inner = config.get(section) or {}
        if not isinstance(inner, Mapping):
            raise ConfigError(f"{origin}: {section} = {reprlib.repr(inner)}: must be an object")
        flat |= inner
    flat |= config
    rope = flat.get("rope_parameters")
    if isinstance(rope, Mapping) and "partial_rotary_factor" in rope:
        flat.setdefault("partial_rotary_factor", rope["partial_rotary_factor"])
    return flat


def _refuse_unread(given: Mapping[str, Any], read: set[str], origin: str) -> None:
    for key, value in given.items():
        if key in read:
            continue
        if key in _UNSUPPORTED and value:
            raise ConfigError(
                f"{origin}: {key} = {reprlib.repr(value)}: perfmodel does not model "
                f"{_UNSUPPORTED[key]}; remove the key, or describe the model with register_model"
            )
        if close := difflib.get_close_matches(str(key), read, n=1, cutoff=_MISSPELT):
            raise UnknownKeyError(f"{origin}: unknown key '{key}'; did you mean '{close[0]}'?")
