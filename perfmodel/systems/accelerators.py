"""Accelerators: the catalogue, and datasheets of new ones."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from perfmodel.arrays import Mask, Num, collapsed, largest, some, total, where
from perfmodel.config import Amount, Batched, Config, Count, Degree, Number, Positive, Word, parse
from perfmodel.errors import ConfigError
from perfmodel.files import gpu_hint, gpu_named, read_data
from perfmodel.systems.network import MAX_AXES

Architecture = Literal[
    "volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx",
    "cdna2", "cdna3", "cdna4", "ascend", "gaudi", "trainium", "tpu", "other",
]  # fmt: skip

# The measured architecture whose kernels each unmeasured one runs. RTX Blackwell (sm120) lacks the
# data-centre part's tensor memory, so libraries give it Ada's kernels.
_FAMILIES = {"turing": "volta", "blackwell-rtx": "ada", "cdna4": "cdna3"}
_FLASH2_IS_BEST = ("volta", "ampere", "ada")
_WITHOUT_BF16 = ("volta", "turing")
_WITH_DEEPEP = ("hopper", "blackwell")

# The datasheet key of each type's peak, then the peaks that stand in where the chip lacks it.
PEAKS = {
    "fp64": ("fp64_tflops",),
    "fp32": ("fp32_tflops",),
    "tf32": ("tf32_tflops", "fp32_tflops"),
    "bf16": ("bf16_tflops",),
    "fp16": ("bf16_tflops",),
    "fp8": ("fp8_tflops",),
    "int8": ("int8_tops",),
    "fp4": ("fp4_tflops",),
}
# Each peak over the 16-bit one, on a chip whose units split in proportion to the operands' width.
PEAK_RATIOS = {"fp64_tflops": 0.25, "fp32_tflops": 0.5, "tf32_tflops": 0.5, "bf16_tflops": 1}
PEAK_RATIOS |= {"fp8_tflops": 2, "int8_tops": 2, "fp4_tflops": 4}
# The wider peak that each follows, unless it is given.
_FOLLOWS = {"fp8_tflops": "bf16_tflops", "int8_tops": "bf16_tflops", "fp4_tflops": "fp8_tflops"}
FOLLOWERS = frozenset({*_FOLLOWS, "tdp_w"})  # keys for which restating the base's value pins it


def catalogue() -> dict[str, dict[str, Any]]:
    """The datasheet of every known GPU, by name."""
    return read_data("gpus.toml")


class _Marketed(Config):
    hbm_gb: Positive


def _from_table_row(row: dict[str, Any]) -> dict[str, Any]:
    """A row of a table of GPUs: `gpu` is its name, and an empty cell is unknown."""
    data = {key: value for key, value in row.items() if str(value) not in ("", "nan", "None")}
    name = str(data.pop("gpu", "custom"))
    if (base := gpu_named(name)) is None:
        return {"name": name, **data}
    if "hbm_gib" in row:  # if that cell is empty, the catalogue knows better than the label
        data.pop("hbm_gb", None)
    return {"name": base, "base": base, **data}


class Accelerator(Config):
    """A datasheet: dense peaks, and one-way rates per GPU. Write a catalogue name instead, or
    {"base": name} with the keys that differ."""

    name: str = "custom"
    base: Annotated[str, Word] | None = None
    """The catalogue GPU that supplies the keys left out, and its fitted kernel curves."""
    architecture: Annotated[Architecture, Word] = "other"
    """Picks the kernel curves of a GPU that has none of its own."""
    fp64_tflops: Batched[Positive] | None = None
    fp32_tflops: Batched[Positive] | None = None
    tf32_tflops: Batched[Positive] | None = None
    bf16_tflops: Batched[Positive]
    """The 16-bit peak, bf16 or fp16."""
    fp8_tflops: Batched[Positive] | None = None
    int8_tops: Batched[Positive] | None = None
    fp4_tflops: Batched[Positive] | None = None
    peak_scale: Batched[Annotated[float, Field(ge=1e-6, le=1e6), Number]] = 1.0
    """Multiplies every peak. Without it too, the base's 8- and 4-bit peaks follow a changed wider
    one, unless they are given."""
    sm_count: Batched[Count] = 108
    """Multiprocessors: how many tiles of a kernel run at once."""
    hbm_gib: Batched[Positive]
    """Memory, as CUDA reports it. `hbm_gb`, in decimal GB, may stand in its place."""
    hbm_gbytes_per_s: Batched[Positive]
    scaleup_gbytes_per_s: Batched[Positive] | None = None
    """NVLink, xGMI or PCIe. Required once two GPUs share a node."""
    scaleup_kind: Annotated[Literal["switch", "mesh", "pcie", "torus"], Word] = "switch"
    """A mesh joins `scaleup_domain` GPUs pair by pair; a larger node of them is switched. Chips of
    kind torus form one of up to `scaleup_domain`, unless the network names another topology."""
    scaleup_domain: Degree = 8
    """The default for the system's `gpus_per_node`."""
    gpus_per_host: Degree | None = None
    """GPUs under one operating system, where a scale-up domain spans several hosts."""
    default_nic_gbps: Batched[Positive] = 400
    """The default for the system's `nic_gbps_per_gpu`."""
    tdp_w: Batched[Positive] | None = None
    """Board power, which the clock must keep within. Default: the base's, grown with the rates."""
    source: str = ""
    hbm_gib_from: str = ""
    """How `hbm_gib` is known, such as reported or estimate."""
    note: str = ""
    host_gbytes_per_s: Batched[Positive] = 32
    """Its link to the host: the default for the system's key of this name."""
    device_name: str = ""
    """What the driver calls it, with a semicolon between variants."""
    exp_rate: Batched[Positive] = 1.0
    """Its rate of exponentials for each FLOP/s, over its architecture's: softmax follows it."""
    torus_dimensions: Annotated[int, Field(ge=1, le=MAX_AXES), Number] | None = None
    """In a torus, it has two links for each. Default: those of `network.shape`, or else 3."""
    torus_wrap_multiple: Degree = 1
    """An axis of a torus wraps round if its length is a multiple of this."""
    torus_wraps_together: bool = False
    """No axis wraps unless all do, as where slices are built of whole cubes."""
    memory_kind: Annotated[Literal["hbm", "gddr", "sram"], Word] = "hbm"
    """Picks the usual energy of a byte, and the usual idle power."""
    idle_w: Batched[Positive] | None = None
    """Power while it runs nothing. Default: a share of its base's TDP, or else of its own."""
    pj_per_flop: Batched[Positive] | None = None
    """Picojoules for a 16-bit FLOP. Default: its base's, or its architecture's."""
    pj_per_byte: Batched[Positive] | None = None
    """Picojoules for a byte of memory. Default: by `memory_kind`."""
    kernel_floor_us: Batched[Amount] | None = None
    """The least time of a simple kernel. The other fixed times of kernels and collectives scale
    with it. Default: its architecture's, 2 to 5."""
    launch_us: Batched[Amount] | None = None
    """The host's time to launch a kernel: 0 where a compiler schedules the whole step. The host's
    other work scales with it. Default: the framework's."""
    runtime_gib: Batched[Amount] | None = None
    """Memory that the runtime and its collectives hold. Default: a GPU's, by the job."""
    scaleup_latency_us: Batched[Amount] | None = None
    """One hop to a neighbour in its domain. Default: its architecture's, about 1."""
    peer_access: bool = True
    """The default for the system's key of this name."""
    host_speed: Batched[Positive] = 1.0
    """The default for the system's key of this name, for a GPU that is sold with its CPU."""

    @model_validator(mode="wrap")
    @classmethod
    def _from_keys(cls, data: Any, check: Callable[[Any], Self]) -> Self:
        data = {"base": data} if isinstance(data, str) else data
        if not isinstance(data, dict):
            return check(data)
        given, stock = cls._with_stock(data)
        gpu = check(stock | given)
        gpu.model_fields_set.difference_update(FOLLOWERS - given.keys())
        return gpu._with_peaks(stock, 1.0, PEAK_RATIOS)

    @staticmethod
    def _with_stock(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the keys that are given, and those of the base."""
        data = _from_table_row(data) if "gpu" in data else dict(data)
        marketed_gb = data.pop("hbm_gb", None)
        if marketed_gb is not None and "hbm_gib" not in data:
            data["hbm_gib"] = parse(_Marketed, {"hbm_gb": marketed_gb}, "size").hbm_gb * 1e9 / 2**30
        if data.get("base") is None:
            return data, {}
        if (name := gpu_named(str(data["base"]))) is None:
            raise ValueError(f"not in the catalogue; {gpu_hint(str(data['base']))}")
        return {"name": name, **data, "base": name}, catalogue()[name]

    def _with_peaks(self, before: Mapping[str, Any], scale: Num, unscaled: Collection[str]) -> Self:
        """Finish a new datasheet, whose fields hold the peaks in effect. It comes from one with the
        peaks `before`, at a `peak_scale` of `scale`, and has its `unscaled` peaks as written."""
        fields, growth = vars(self), dict[str, Num]()
        for key in (key for key in PEAK_RATIOS if fields[key] is not None):
            if key in _FOLLOWS and key not in self.model_fields_set:
                fields[key] = fields[key] * growth.get(_FOLLOWS[key], growth.get("bf16_tflops", 1))
            else:
                fields[key] = fields[key] * (self.peak_scale / (1 if key in unscaled else scale))
            if before.get(key) is not None:
                growth[key] = collapsed(fields[key] / before[key])
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """The peaks of an `update` are as written, so the others follow as they do in a file."""
        copy = super().model_copy(update=update, deep=deep)
        if not update or update.keys().isdisjoint((*PEAK_RATIOS, "peak_scale")):
            return copy
        return copy._with_peaks(vars(self), self.peak_scale, update)

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        keys = dump(self)
        peaks = (key for key in PEAK_RATIOS if keys.get(key) is not None)
        return keys | {key: float(f"{keys[key] / self.peak_scale:.15g}") for key in peaks}

    def changes(self) -> dict[str, Any]:
        """Return the keys that make it out of its base."""
        stock = Accelerator.model_validate(self.base).model_dump(mode="json")
        return {k: x for k, x in self.given().items() if k in FOLLOWERS or x != stock[k]}

    @property
    def family(self) -> str:
        """The architecture whose curves serve where its own has none."""
        return _FAMILIES.get(self.architecture, self.architecture)

    @property
    def best_flash(self) -> str:
        """The kernel that runs where flash3 is asked for."""
        return "flash2" if self.family in _FLASH2_IS_BEST else "flash3"

    def each(self, figure: Callable[["Accelerator"], float]) -> Num:
        """A figure that follows from its name: an array where a sweep stacks several GPUs."""
        return figure(self)

    def is_of(self, architectures: Collection[str]) -> Mask:
        return self.each(lambda gpu: gpu.architecture in architectures) > 0

    @property
    def lacks_bf16(self) -> Mask:
        """Whether its 16-bit peak is for fp16 alone."""
        return self.is_of(_WITHOUT_BF16)

    def is_named(self, word: str) -> Mask:
        """Return whether the driver's name for it holds a word, which is given in lower case."""
        return self.each(lambda gpu: word in gpu.device_name.lower()) > 0

    def runs_deepep(self, needed: bool) -> bool:
        """Where it is not `needed`, the GPUs of a stack may differ in this."""
        return self.architecture in _WITH_DEEPEP

    @property
    def runs_ports(self) -> bool:
        """Whether its kernels are ports of those that were written and tuned for CUDA."""
        return self.family in ("cdna2", "cdna3", "ascend", "gaudi", "trainium", "tpu")

    @property
    def curve_keys(self) -> tuple[str, ...]:
        """What fitted constants are keyed by, the most specific first."""
        shared = self.architecture, self.family
        return (self.base, *shared) if self.base else shared

    def stock(self, key: str) -> Num:
        """Return a figure of its base; 0 if there is none."""
        return self.each(lambda gpu: _stock(gpu.base, key))

    @property
    def has_stock_power(self) -> bool:
        return some(self.stock("tdp_w"))

    @property
    def stated_tdp_w(self) -> Num | None:
        """None where it is left to follow the rates."""
        return self.tdp_w if "tdp_w" in self.model_fields_set else None

    @property
    def as_16_bit_tflops(self) -> Num:
        """The 16-bit peak, or half the 8-bit or a quarter of the 4-bit one if that is more."""
        return largest(x for key, x in self._as_16_bit.items() if PEAK_RATIOS[key] >= 1)

    @property
    def _as_16_bit(self) -> dict[str, Num]:
        peaks = ((key, getattr(self, key)) for key in PEAK_RATIOS)
        # In a stack of GPUs, a peak that some lack is NaN in their rows.
        return {key: where(x > 0, x, 0.0) / PEAK_RATIOS[key] for key, x in peaks if x is not None}

    @property
    def priced_parts(self) -> dict[str, Num]:
        """How much one chip has of each thing on it that `prices` name."""
        peaks = {"tflops": self.as_16_bit_tflops, "format_tflops": total(self._as_16_bit.values())}
        memory = {"hbm_gib": self.hbm_gib, "hbm_gbytes_per_s": self.hbm_gbytes_per_s}
        return {"chip": 1.0, **peaks, **memory}

    @property
    def memory_bytes(self) -> Num:
        return self.hbm_gib * 2.0**30

    @property
    def memory_bytes_per_s(self) -> Num:
        return self.hbm_gbytes_per_s * 1e9

    def supports(self, dtype: str) -> bool:
        return any(getattr(self, key) is not None for key in PEAKS.get(dtype, ()))

    def peak_flops(self, dtype: str) -> Num:
        for key in PEAKS.get(dtype, ()):
            if (tflops := getattr(self, key)) is not None:
                return tflops * 1e12  # type: ignore[no-any-return]
        usable = ", ".join(name for name in PEAKS if self.supports(name))
        raise ConfigError(f"precision {dtype}: {self.name} has no {dtype} rate; it has {usable}")


@cache
def _stock(base: str | None, key: str) -> float:
    return getattr(Accelerator.model_validate(base), key) or 0.0 if base else 0.0
