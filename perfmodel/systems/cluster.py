"""A cluster: its accelerator, how many there are, and what joins them."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer

from perfmodel.arrays import Num
from perfmodel.config import Amount, Config, Degree, Fraction, Positive, Share, Word, parse
from perfmodel.errors import ConfigError
from perfmodel.files import Source, read_config
from perfmodel.systems.accelerators import Accelerator
from perfmodel.systems.network import Network


class Utilisation(Config):
    """The flat shares of peak that the `madmax` cost model prices by. The defaults are ZionEX's
    (Hsia et al., ISCA 2024)."""

    flops_util: Fraction = 0.705
    mem_bw_util: Fraction = 0.836
    nvlink_util: Fraction = 0.6667
    ibroce_util: Fraction = 0.56
    ar_perc_intra: Share = 0.2746


class System(Config):
    """A cluster of equal GPUs."""

    name: str = ""
    type: Annotated[Literal["gpu"], Word] = "gpu"
    gpu: Accelerator
    """A catalogue name, or a datasheet."""
    num_devices: Degree
    """GPUs in the job; `num_gpus` means the same."""
    gpus_per_node: Degree | None = None
    """GPUs that share one scale-up domain. Default: the GPU's `scaleup_domain`."""
    nic_gbps_per_gpu: Positive | None = None
    """Gbit/s, one way. Default: the GPU's `default_nic_gbps`."""
    network: Network = Field(default_factory=Network)
    price_per_gpu_hour: Amount | None = None
    """Dollars."""
    utilisation: Utilisation | None = None
    """For the `madmax` cost model. A MAD-Max file brings its own."""

    @field_serializer("gpu")
    def _name_or_changes(self, gpu: Accelerator) -> str | dict[str, Any]:
        """Write only what differs from the catalogue, so that a sweep can change the base."""
        if gpu.base is None:
            return gpu.given()
        stock = dict(Accelerator.model_validate(gpu.base))
        changes = {key: value for key, value in gpu if value != stock[key]}
        return {"base": gpu.base, **changes} if changes else gpu.base

    @property
    def node_size(self) -> Num:
        return self.gpu.scaleup_domain if self.gpus_per_node is None else self.gpus_per_node

    @property
    def nic_bytes_per_s(self) -> Num:
        gbps = self.gpu.default_nic_gbps if self.nic_gbps_per_gpu is None else self.nic_gbps_per_gpu
        return gbps * 1e9 / 8

    @property
    def scaleup_bytes_per_s(self) -> Num:
        if self.gpu.scaleup_gbytes_per_s is None:
            raise ConfigError(
                f"gpu {self.gpu.name} has no link rate; give gpu.scaleup_gbytes_per_s (one way)"
            )
        return self.gpu.scaleup_gbytes_per_s * 1e9

    @property
    def slowest_gpu_speed(self) -> float:
        """The speed of the job's slowest GPU, as a share of a healthy one's."""
        return 1.0


def load_system(source: Source | System) -> System:
    """A system from a preset name, a path or a dict, in perfmodel's format or MAD-Max's."""
    if isinstance(source, System):
        return source
    data, origin = read_config("system", source)
    if "num_gpus" in data and "num_devices" not in data:
        data["num_devices"] = data.pop("num_gpus")
    return parse(System, data, origin)
