"""Refuse the keys that would change a model, and that its row does not read."""

import difflib
import re
import reprlib
from collections.abc import Collection

from perfmodel.errors import ConfigError, UnknownKeyError
from perfmodel.models.huggingface.table import Keys

OWN_FORMAT = (
    "describe the model in perfmodel's own format, with a 'type' (`perfmodel schema model` lists "
    "the keys), or with register_model; or capture its module with perfmodel.from_torch"
)
# A feature's keys are refused when set, unless the row lists the feature.
_FEATURES = {
    "experts": r"experts?(_|$)|(^|_)moe(_|$)",
    "recurrent layers": r"mamba|ssm_|^linear_.*(head|kernel|attn)|hybrid_override|conv_L_",
    "sparse attention": r"^index(er)?_|sparse_attention",
    "chunked attention": r"^attention_chunk_size",
    "compressed attention": r"^compress_rat|^hc_mult|^o_lora_rank",
    "shared keys and values": r"kv_shared|kv_source|^use_cla$",
    "per-layer inputs": r"per_layer_input|^altup_|^laurel_",
    "a vision tower": r"^(vision_config|visual)$",
    "an audio tower": r"^audio_config$",
    "bidirectional attention": r"^use_bidirectional_attention|^prefix_lm",
    "cross-attention": r"^(add_cross_attention|cross_attention_layers)",
    "layers of differing shapes": r"^(block_configs|pruned_heads|use_mla)$",
}
_COUNTS_PARTS = r"^(num|n)_(.*_)?(layers|heads|loops|streams|blocks)$|_lora_rank$"
# The similarity above which an unread key is taken for a slip: one letter in ten or more.
_MISSPELT = 0.94


def refuse_unread(given: Keys, read: set[str], features: Collection[str], origin: str) -> None:
    def refuse(key: str, what: str) -> None:
        raise ConfigError(
            f"{origin}: {key} = {reprlib.repr(given[key])}: perfmodel does not model {what} in "
            f"this model_type; remove the key, or {OWN_FORMAT}"
        )

    sizes = [value for key, value in given.items() if key in read and isinstance(value, int)]
    for key, value in given.items():
        if key.startswith("_") or "." in key:  # private, or inside a section
            continue
        named = [feature for feature, words in _FEATURES.items() if re.search(words, key)]
        is_set = value is not None and value not in (0, "", [], {})
        if is_set and named and set(features).isdisjoint(named):
            refuse(key, named[0])
        if key in read:
            continue
        if close := difflib.get_close_matches(key, read, n=1, cutoff=_MISSPELT):
            raise UnknownKeyError(f"{origin}: unknown key '{key}'; did you mean '{close[0]}'?")
        if is_set and value not in sizes and re.search(_COUNTS_PARTS, key):  # nor a size restated
            refuse(key, "what it counts")
