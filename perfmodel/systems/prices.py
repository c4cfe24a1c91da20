"""What a machine's parts cost to buy, and what they draw."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from perfmodel.config import Amount, Batched, Config, Number, Positive, Word
from perfmodel.files import read_data

ON_CHIP = ("chip", "tflops", "format_tflops", "hbm_gib", "hbm_gbytes_per_s")


class PerPart(Config):
    """Dollars, or watts, for one of each. Rates are one way."""

    chip: Batched[Amount] = 0.0
    """A package, whatever is in it."""
    tflops: Batched[Amount] = 0.0
    """Of the 16-bit peak, or of half the 8-bit or a quarter of the 4-bit one if that is more."""
    hbm_gib: Batched[Amount] = 0.0
    hbm_gbytes_per_s: Batched[Amount] = 0.0
    host: Batched[Amount] = 0.0
    """A chip's share of CPUs, their memory and the chassis, for each unit of `host_speed`."""
    nic_gbps: Batched[Amount] = 0.0
    switch_port_gbps: Batched[Amount] = 0.0
    link_gbps: Batched[Amount] = 0.0
    """A cable of the network, with both its ends."""
    scaleup_port_gbps: Batched[Amount] = 0.0
    scaleup_link_gbps: Batched[Amount] = 0.0
    format_tflops: Batched[Amount] = 0.0
    """Of every format's peak, counted as 16-bit and summed: the logic that formats do not share."""
    scaleup_cable_gbps: Batched[Amount] = 0.0
    """What copper cable adds to a scale-up link that leaves a server of 8."""
    scaleup_optics_gbps: Batched[Amount] = 0.0
    """What optics add to one that passes `network.copper_reach_gpus`, in place of that."""
    chip_w: Batched[Amount] = 0.0
    """A watt of a chip's TDP: its power stages and cooling."""
    host_memory_gib: Batched[Amount] = 0.0
    """Where the system gives its size."""
    host_gbytes_per_s: Batched[Amount] = 0.0
    wan_gbps: Batched[Amount] = 0.0
    """A site's link to the others."""

    @property
    def covers_chip(self) -> bool:
        return not self.model_fields_set.isdisjoint(ON_CHIP)


class Prices(Config):
    """`illustrative`; {"base": "illustrative"} with the keys that differ; or all your own."""

    base: Annotated[Literal["illustrative"], Word] | None = None
    dollars: PerPart = Field(default_factory=PerPart)
    watts: PerPart = Field(default_factory=PerPart)
    lifetime_years: Batched[Positive] = 4.0
    """Over which the capital is written off."""
    dollars_per_kwh: Batched[Amount] = 0.0
    pue: Batched[Annotated[float, Field(ge=1, le=10), Number]] = 1.0
    """The building's power over the machine's."""

    untried = (*Config.untried, "base", "dollars", "watts")

    @model_validator(mode="before")
    @classmethod
    def _from_shipped(cls, data: Any) -> Any:
        data = {"base": data} if isinstance(data, str) else data
        if not isinstance(data, dict):
            return data
        base = dict(read_data("prices.toml").get(str(data.get("base")).strip().lower(), {}))
        chip_watts = base.pop("chip_watts", {})
        if isinstance(data.get("watts"), dict) and not data["watts"].keys().isdisjoint(ON_CHIP):
            base["watts"] = base.get("watts", {}) | chip_watts
        tables = (key for key in ("dollars", "watts") if isinstance(data.get(key), dict))
        return base | data | {key: base.get(key, {}) | data[key] for key in tables}
