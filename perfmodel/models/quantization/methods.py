"""What each quantisation method's config says of formats, scales and modules."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field, StringConstraints

from perfmodel.config import Config, Count, Number, Word
from perfmodel.models.structure import Stored

Scheme: TypeAlias = tuple[tuple[str, ...], Stored]  # the modules that it is for, or () for all
Names = Annotated[tuple[str, ...], Field(max_length=2**18)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
Bits = Annotated[int, Field(ge=2, le=8), Number]
GroupSize = Annotated[int, Field(ge=-1), Number]  # -1: a scale for each row, which is negligible

_SCALE_BYTES = 2
_FP8 = Stored("fp8", 1.0, False)
_NVFP4 = Stored("fp4", 0.5 + 1 / 16, False)  # a one-byte scale for 16 values
_MXFP4 = Stored("fp4", 0.5 + 1 / 32, False)
_ALGORITHMS = {"fp8": _FP8, "nvfp4": _NVFP4, "mxfp4": _MXFP4}
_EXPERTS = ("experts",)


def _integers(bits: int, group: int | None, zero_points: bool, weight_only: bool = True) -> Stored:
    scales = (_SCALE_BYTES + zero_points * bits / 8) / group if group and group > 0 else 0.0
    return Stored("int4" if bits <= 4 else "int8", bits / 8 + scales, weight_only)


class _Section(Config):
    model_config = ConfigDict(extra="ignore")


class _Numbers(_Section):
    num_bits: Bits = 8
    type: Annotated[Literal["int", "float"], Word] = "int"
    group_size: GroupSize | None = None
    symmetric: bool = True


class _Group(_Section):
    """Of compressed-tensors, and of ModelOpt's newer files."""

    targets: Names = ()
    weights: _Numbers
    input_activations: _Numbers | None = None

    @property
    def scheme(self) -> Scheme:
        weights, alone = self.weights, self.input_activations is None
        bits, group = weights.num_bits, weights.group_size
        if weights.type == "int":
            stored = _integers(bits, group, not weights.symmetric, alone or bits < 8)
        else:
            scales = 1 / group if group and group > 0 else 0.0
            stored = Stored("fp4" if bits <= 4 else "fp8", bits / 8 + scales, alone)
        return () if "Linear" in self.targets else self.targets, stored


class Quantization(_Section):
    """The keys of a quantization_config that decide sizes."""

    quant_method: Name = ""
    quant_algo: Name = ""
    bits: Bits = 4
    group_size: GroupSize = 128
    weight_block_size: tuple[Count, Count] | None = None
    expert_dtype: Name | None = None
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    quantized_layers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_use_double_quant: bool = False
    kv_cache_scheme: Any = None
    kv_cache_quant_algo: Any = None
    modules_to_not_convert: Names = ()
    ignore: Names = ()
    ignored_layers: Names = ()
    exclude_modules: Names = ()
    llm_int8_skip_modules: Names = ()
    dynamic: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        if self.load_in_4bit or self.load_in_8bit:
            return "bitsandbytes"
        return self.quant_method or self.quant_algo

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
        return [*excepted, *(x for each in (*lists, self.llm_int8_skip_modules) for x in each)]

    def schemes(self) -> list[Scheme]:
        """The first that names a matrix is its own. None if the method is not known."""
        if self.quantized_layers:
            used = {k: str(v.get("quant_algo")).lower() for k, v in self.quantized_layers.items()}
            named = {x: tuple(k for k in used if used[k] == x) for x in set(used.values())}
            return [] if named.keys() - _ALGORITHMS else [(named[x], _ALGORITHMS[x]) for x in named]
        if self.config_groups:
            return sorted((x.scheme for x in self.config_groups.values()), key=lambda x: not x[0])
        if self.name in ("awq", "gptq"):
            return [((), _integers(self.bits, self.group_size, zero_points=True))]
        if self.load_in_4bit:  # an fp32 scale for 64 values, or a byte and an fp32 one for 256 such
            scales = (1 + 4 / 256 if self.bnb_4bit_use_double_quant else 4) / 64
            return [((), Stored("nf4", 0.5 + scales, True))]
        if self.load_in_8bit:
            return [((), _integers(8, None, zero_points=False))]
        if self.name == "mxfp4":
            return [(_EXPERTS, _MXFP4)]
        if self.name in ("fp8", "fbgemm_fp8"):
            rows, columns = self.weight_block_size or (2**20, 2**20)
            stored = _FP8._replace(weight_bytes=1 + 4 / (rows * columns))  # an fp32 scale a block
            return [(_EXPERTS, _MXFP4)] * (self.expert_dtype in ("fp4", "mxfp4")) + [((), stored)]
        known = _ALGORITHMS.get(self.quant_algo or self.name)
        return [((), known)] if known else []
