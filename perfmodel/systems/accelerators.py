"""Accelerators: the catalogue, and datasheets of new ones."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from perfmodel.arrays import Mask, Num, some, where
from perfmodel.config import Batched, Config, Count, Degree, Number, Positive, Word, parse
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
    """Board power, for the energy of a run."""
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

    @model_validator(mode="before")
    @classmethod
    def _from_catalogue(cls, data: Any) -> Any:
        data = {"base": data} if isinstance(data, str) else data
        if not isinstance(data, dict):
            return data
        data = _from_table_row(data) if "gpu" in data else dict(data)
        marketed_gb = data.pop("hbm_gb", None)
        if marketed_gb is not None and "hbm_gib" not in data:
            data["hbm_gib"] = parse(_Marketed, {"hbm_gb": marketed_gb}, "size").hbm_gb * 1e9 / 2**30
        if data.get("base") is None:
            return data
        if (name := gpu_named(str(data["base"]))) is None:
            raise ValueError(f"not in the catalogue; {gpu_hint(str(data['base']))}")
        return {"name": name, **catalogue()[name], **data, "base": name}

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

    @property
    def tflops_per_w(self) -> Num | None:
        """A chip that keeps its base's TDP keeps that ratio: its power grows with its peak."""
        if self.tdp_w is None:
            return None
        if not some(stock_w := self.each(lambda gpu: gpu.stock("tdp_w"))):
            return self.bf16_tflops / self.tdp_w
        stock_tflops = self.each(lambda gpu: gpu.stock("bf16_tflops"))
        if not some(changed := self.tdp_w != stock_w):
            return stock_tflops / stock_w
        return where(changed, self.bf16_tflops, stock_tflops) / self.tdp_w

    def stock(self, key: str) -> float:
        """A figure of its base; 0 if there is none."""
        return catalogue().get(self.base or "", {}).get(key, 0.0)  # type: ignore[no-any-return]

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
