"""What each quantisation method's config says of formats, scales and modules."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field, StringConstraints, field_validator

from perfmodel.config import Config, Count, Number, Word, parse
from perfmodel.models.structure import Stored

Names = Annotated[tuple[str, ...], Field(max_length=2**18)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
Bits = Annotated[int, Field(ge=2, le=16), Number]
GroupSize = Annotated[int, Field(ge=-1), Number]  # -1: a scale for each row, which is negligible

UNQUANTISED = Stored("bf16", 2.0, True)
_SCALE_BYTES = 2
_FP8 = Stored("fp8", 1.0, False)
_NVFP4 = Stored("fp4", 0.5 + 1 / 16, False)  # a one-byte scale for 16 values
_MXFP4 = Stored("fp4", 0.5 + 1 / 32, False)
_ALGORITHMS = {"fp8": _FP8, "nvfp4": _NVFP4, "mxfp4": _MXFP4}
_ALL, _EXPERTS = ("Linear",), ("experts",)
# The weights of compressed-tensors' named schemes, by the start of the name; W4A16 and its like
# are read from their digits.
_NAMED_WEIGHTS: dict[str, dict[str, Any]] = {
    "FP8_BLOCK": {"type": "float", "block_structure": (128, 128)},
    "FP8": {"type": "float"},
    "INT8": {},
    "NVFP4": {"type": "float", "num_bits": 4, "group_size": 16},
    "MXFP4": {"type": "float", "num_bits": 4, "group_size": 32},
    "MXFP8": {"type": "float", "group_size": 32},
}


class Scheme(NamedTuple):
    targets: tuple[str, ...]  # the modules that it is for
    stored: Stored


def _integers(bits: int, group: int | None, zero_points: bool, weight_only: bool = True) -> Stored:
    if bits > 8:
        return UNQUANTISED
    scales = (_SCALE_BYTES + zero_points * bits / 8) / group if group and group > 0 else 0.0
    return Stored("int4" if bits <= 4 else "int8", bits / 8 + scales, weight_only)


class _Section(Config):
    model_config = ConfigDict(extra="ignore")


class _Numbers(_Section):
    num_bits: Bits = 8
    type: Annotated[Literal["int", "float"], Word] = "int"
    group_size: GroupSize | None = None
    symmetric: bool = True
    block_structure: tuple[Count, Count] | None = None

    @field_validator("block_structure", mode="before")
    @classmethod
    def _older_spelling(cls, block: Any) -> Any:
        return block.split("x") if isinstance(block, str) else block


class _Group(_Section):
    """One of `config_groups`, in compressed-tensors and in ModelOpt's newer files."""

    targets: Names = ()
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None

    @property
    def scheme(self) -> Scheme:
        weights, alone = self.weights or _Numbers(num_bits=16), self.input_activations is None
        bits, group = weights.num_bits, weights.group_size
        if weights.type == "int" or bits > 8:
            stored = _integers(bits, group, not weights.symmetric, alone or bits < 8)
        else:
            scales = 1 / group if group and group > 0 else 0.0
            stored = Stored("fp4" if bits <= 4 else "fp8", bits / 8 + scales, alone)
        return Scheme(self.targets or _ALL, stored)


def _named_group(name: str, targets: list[Any]) -> dict[str, Any]:
    """Spell out a group that is written as a scheme's name with a list of targets."""
    name = name.upper()
    weights = next((x for start, x in _NAMED_WEIGHTS.items() if name.startswith(start)), None)
    if digits := re.match(r"W(\d)A", name):
        group = None if name == "W8A8" else 128
        weights = {"num_bits": digits[1], "group_size": group, "symmetric": "ASYM" not in name}
    if weights is None:
        raise ValueError(f"the scheme {name} is not known; give the group's weights")
    inputs: dict[str, Any] | None = None if "A16" in name else {}
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def _or_older(default: Any, *names: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Quantization(_Section):
    """The keys of a quantization_config that decide sizes."""

    quant_method: Name = ""
    quant_algo: Name = ""
    bits: Bits = _or_older(4, "bits", "w_bit", "wbits")
    group_size: GroupSize = _or_older(128, "group_size", "q_group_size", "groupsize")
    weight_block_size: tuple[Count, Count] | None = None
    expert_dtype: Name | None = None
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    quantized_layers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    load_in_4bit: bool = _or_older(False, "load_in_4bit", "_load_in_4bit")
    load_in_8bit: bool = _or_older(False, "load_in_8bit", "_load_in_8bit")
    bnb_4bit_use_double_quant: bool = False
    kv_cache_scheme: Any = None
    kv_cache_quant_algo: Any = None
    modules_to_not_convert: Names = ()
    ignore: Names = ()
    ignored_layers: Names = ()
    exclude_modules: Names = ()
    llm_int8_skip_modules: Names = ()
    dynamic: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """GPTQ: patterns of modules that are left out ("-:"), or have other bits or groups."""
    modules_in_block_to_quantize: tuple[Names, ...] = ()
    sparsity_config: dict[str, Any] = Field(default_factory=dict)
    inference_only: bool = False
    """Our own key: the model is released in this format, but trained from 16-bit weights."""

    @field_validator("config_groups", mode="before")
    @classmethod
    def _named_groups(cls, groups: Any) -> Any:
        if not isinstance(groups, dict):
            return groups
        return {k: _named_group(str(k), x) if isinstance(x, list) else x for k, x in groups.items()}

    @property
    def name(self) -> str:
        if self.load_in_4bit or self.load_in_8bit:
            return "bitsandbytes"
        return self.quant_method or self.quant_algo

    @property
    def lists_targets(self) -> bool:
        return bool(self.config_groups or self.quantized_layers)

    @property
    def scale_block(self) -> tuple[int, int] | None:
        blocks = (x.weights.block_structure for x in self.config_groups.values() if x.weights)
        return self.weight_block_size or next(filter(None, blocks), None)

    @property
    def kv_dtype(self) -> str | None:
        return "fp8" if self.kv_cache_scheme or self.kv_cache_quant_algo else None

    @property
    def quantises_towers(self) -> bool:
        """AWQ and GPTQ calibrate on text, and so walk the language model's layers alone."""
        return self.name not in ("awq", "gptq")

    def skipped(self) -> list[str]:
        lists = self.modules_to_not_convert, self.ignore, self.ignored_layers, self.exclude_modules
        excepted = [f"re:{key[2:]}" for key in self.dynamic if key.startswith("-:")]
        return [*excepted, *(x for names in (*lists, self.llm_int8_skip_modules) for x in names)]

    def schemes(self) -> list[Scheme]:
        """Return the formats and what they are for; nothing if the method is not known."""
        if self.sparsity_config.get("format", "dense") != "dense":  # sparse weights are smaller
            return []
        if self.quantized_layers:
            return self._layer_schemes()
        if self.config_groups:
            return [group.scheme for group in self.config_groups.values()]
        if self.name in ("awq", "gptq"):
            return self._integer_schemes()
        if self.load_in_4bit:  # an fp32 scale for 64 values, or a byte and an fp32 one for 256 such
            scales = (1 + 4 / 256 if self.bnb_4bit_use_double_quant else 4) / 64
            return [Scheme(_ALL, Stored("nf4", 0.5 + scales, True))]
        if self.load_in_8bit:
            return [Scheme(_ALL, _integers(8, None, zero_points=False))]
        if self.name == "mxfp4":
            return [Scheme(_EXPERTS, _MXFP4)]
        if self.name in ("fp8", "fbgemm_fp8"):
            rows, columns = self.weight_block_size or (2**20, 2**20)
            stored = _FP8._replace(weight_bytes=1 + 4 / (rows * columns))  # an fp32 scale a block
            experts = [Scheme(_EXPERTS, _MXFP4)] if self.expert_dtype in ("fp4", "mxfp4") else []
            return [*experts, Scheme(_ALL, stored)]
        known = _ALGORITHMS.get(self.quant_algo or self.name)
        return [Scheme(_ALL, known)] if known else []

    def _layer_schemes(self) -> list[Scheme]:
        """Read ModelOpt's list of modules, each with its algorithm."""
        modules: dict[str, list[str]] = {}
        for module, keys in self.quantized_layers.items():
            modules.setdefault(str(keys.get("quant_algo")).lower(), []).append(module)
        if modules.keys() - _ALGORITHMS:
            return []
        return [Scheme(tuple(names), _ALGORITHMS[name]) for name, names in modules.items()]

    def _integer_schemes(self) -> list[Scheme]:
        """Read AWQ's and GPTQ's format, after the exceptions that `dynamic` makes to it."""
        usual = {"bits": self.bits, "group_size": self.group_size}
        schemes = []
        for pattern, keys in self.dynamic.items():
            if not pattern.startswith("-:"):
                other = parse(Quantization, usual | (keys or {}), "quantization_config: dynamic")
                stored = _integers(other.bits, other.group_size, zero_points=True)
                schemes.append(Scheme((f"re:{pattern.removeprefix('+:')}",), stored))
        listed = tuple(f"*.{x}" for names in self.modules_in_block_to_quantize for x in names)
        stored = _integers(self.bits, self.group_size, zero_points=True)
        return [*schemes, Scheme(listed or _ALL, stored)]
