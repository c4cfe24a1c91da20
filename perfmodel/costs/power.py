"""The one model of a chip's power, behind its watts, its energy and its clock.

    watts = idle + awake + joules per FLOP x FLOP/s + joules per byte x bytes/s

A long GEMM draws a card's whole TDP, which gives the joules of a FLOP. A changed datasheet keeps
its base's joules. A whole one is believed, as far as the leanest real card goes. A kernel that
wants more watts than its limit leaves runs at a lower clock: power falls as the clock's cube while
the voltage can follow it down, and in proportion after that.
"""

from dataclasses import dataclass

from perfmodel.arrays import Num, maximum, minimum, scale, some, total, where
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.operations import DTYPE_BYTES
from perfmodel.systems.accelerators import PEAK_RATIOS, PEAKS, Accelerator
from perfmodel.systems.cluster import System

BEST_SHARE = 0.95  # of the peak, for a GEMM that power does not limit
GEMM_EFFICIENCY = {dtype: f"gemm_{dtype}_efficiency" for dtype in DTYPE_BYTES} | {
    "bf16": "gemm_efficiency",
    "fp16": "gemm_efficiency",
}
CHECKED_SHARE = 0.6  # of a chip's watts: under a lower limit, measured speeds miss by a third
_TINY = 1e-30


def throttling(gpu: Accelerator, constants: Constants, dtype: str, sustained: Num = 1.0) -> Num:
    """Return a matmul's time at stock over that on the card that its curves were timed on, by the
    power behind its type's peak. `sustained` is what a long run adds there; a card with power and
    memory rate to spare loses neither. `ChipPower.slowdown` takes over below the stock power."""
    keys, slowness = gpu.curve_keys, sustained
    if gpu.tdp_w is not None:
        intensity = _drawing_tflops(gpu, dtype) / gpu.hbm_gbytes_per_s
        if gpu.has_stock_power:
            intensity = minimum(intensity, gpu.stock("bf16_tflops") / gpu.stock("hbm_gbytes_per_s"))
        starved = minimum(1e3 * intensity / constants("starved_flops_per_byte", *keys), 1)
        load = maximum(power_load(gpu, constants, dtype), starved)
        slowness = sustained * load ** constants("power_exponent")
    return maximum(slowness, minimum(constants("gemm_efficiency", *keys) / BEST_SHARE, 1))


def power_load(gpu: Accelerator, constants: Constants, dtype: str) -> Num:
    """Return a chip's peak per watt over its architecture's usual, up to its base's or the leanest
    real card's."""
    usual = constants("usual_tflops_per_w", *gpu.curve_keys)
    load = constants("leanest_power_load")
    if gpu.has_stock_power:
        load = gpu.stock("bf16_tflops") / gpu.stock("tdp_w") / usual
    if (tdp_w := gpu.stated_tdp_w) is None:
        return load if gpu.has_stock_power else 1.0
    return minimum(_drawing_tflops(gpu, dtype) / tdp_w / usual, load)


def _drawing_tflops(gpu: Accelerator, dtype: str) -> Num:
    """Return the 16-bit peak that draws as much as a type's own: by the base's ratio of the two, or
    else by their widths. Units that a kernel leaves idle take none of its watts."""
    key = next((x for x in PEAKS.get(dtype, ()) if getattr(gpu, x) is not None), "bf16_tflops")
    if key == "bf16_tflops":
        return gpu.bf16_tflops
    own, stock = getattr(gpu, key), gpu.stock(key)
    by_width = own / PEAK_RATIOS[key]
    if key == "fp4_tflops" and gpu.fp8_tflops is not None:  # its operands come no faster than this
        by_width = minimum(by_width, gpu.fp8_tflops / 2)
    elif key == "int8_tops":  # integers past twice the 16-bit rate are the cheaper for it
        by_width = minimum(by_width, gpu.bf16_tflops)
    elif key in ("fp32_tflops", "fp64_tflops"):  # other units, in no usual ratio to the 16-bit ones
        by_width = gpu.bf16_tflops
    return where(stock > 0, own / maximum(stock, _TINY) * gpu.stock("bf16_tflops"), by_width)


def as_limited(system: System) -> Accelerator:
    """Return the system's GPU without the watts above its base's that its limit withholds."""
    gpu, limit_w = system.gpu, system.power_limit_w
    if limit_w is None or (tdp_w := gpu.stated_tdp_w) is None or not gpu.has_stock_power:
        return gpu
    return gpu.model_copy(update={"tdp_w": minimum(tdp_w, limit_w)})


@dataclass(frozen=True, eq=False)
class ChipPower:
    """One chip of a system."""

    system: System
    constants: Constants

    @property
    def is_known(self) -> bool:
        """Whether the system says enough of its power for results to give watts."""
        system, gpu = self.system, self.system.gpu
        stated = gpu.tdp_w, gpu.idle_w, gpu.pj_per_flop, system.power_limit_w, system.prices
        return any(each is not None for each in stated)

    @cached_property
    def idle_w(self) -> Num:
        if (stated := self.system.gpu.idle_w) is not None:
            return stated
        return scale(self._constant("idle_power_share") * self._size_w, self._priced)

    @cached_property
    def awake_w(self) -> Num:
        """What any running kernel adds to that: clocks, schedulers and caches."""
        return scale(self._constant("awake_power_share") * self._size_w, self._priced)

    @cached_property
    def waiting_w(self) -> Num:
        """Its power in a job, while it waits for the host or for other chips."""
        waiting_w = self.idle_w + self.constants("waiting_power_share") * self.awake_w
        return minimum(waiting_w, self.full_w)

    @cached_property
    def limit_w(self) -> Num | None:
        """What its clock must keep it under. None for a chip that has the watts for its rates."""
        cap_w = self.system.power_limit_w
        if self.system.gpu.stated_tdp_w is None:
            return cap_w
        return self.full_w

    @cached_property
    def full_w(self) -> Num:
        """The most that it draws."""
        cap_w = self.system.power_limit_w
        return self.rated_w if cap_w is None else minimum(self.rated_w, cap_w)

    @property
    def rated_w(self) -> Num:
        """The most that it would draw with no cap."""
        return scale(self._board_w, self._priced)

    @property
    def starving(self) -> Num:
        """How many times its limit is under the least at which the law meets measured speeds."""
        if self.limit_w is None:
            return 1.0
        wanted_w = self._wanted_w if self.system.gpu.has_stock_power else self._board_w
        return maximum(CHECKED_SHARE * scale(wanted_w, self._priced) * self.share(1.0), 1.0)

    @cached_property
    def joules_per_byte(self) -> Num:
        return scale(self._joules_per_byte, self._priced)

    def joules_per_flop(self, dtype: str, share: Num) -> Num:
        """A long GEMM reaches this `share` of the peak of `dtype`."""
        gpu, width = self.system.gpu, DTYPE_BYTES[dtype] / 2
        if gpu.pj_per_flop is not None:
            return scale(gpu.pj_per_flop * (1e-12 * width), self._priced)
        tflops = self._usual_tflops / width
        for key in reversed(PEAKS[dtype]) if gpu.has_stock_power else ():
            tflops = where(gpu.stock(key) > 0, gpu.stock(key), tflops)
        if gpu.tdp_w is not None and not gpu.has_stock_power:
            leanest = tflops * self.constants("leanest_power_load")
            tflops = minimum(gpu.peak_flops(dtype) / 1e12, leanest)
        return scale(self._working_w / (1e12 * tflops * share), self._priced)

    @property
    def mixed_energy(self) -> Num:
        """A FLOP's energy in a whole job over that in a long GEMM, which has a lower voltage."""
        stated = self.system.gpu.pj_per_flop is not None
        return 1.0 if stated else self.constants("mixed_flop_energy")

    def slowdown(self, arithmetic_w: Num, memory_w: Num) -> Num:
        """Return a kernel's time under the limit over its time at stock, where it draws these
        watts. Stock times already hold a mix of the two to the TDP, so they add in quadrature."""
        if self.limit_w is None:
            return 1.0
        wanted_w = self.awake_w + (arithmetic_w * arithmetic_w + memory_w * memory_w) ** 0.5
        load = wanted_w / maximum(self.limit_w - self.idle_w, _TINY)
        if not some(load > 1):
            return 1.0
        by_voltage = maximum(load, 1.0) ** self.constants("power_exponent")
        return maximum(by_voltage, load / self.constants("voltage_saving"))

    def joules(self, step_s: Num, busy_s: Num, work_j: Num) -> Num:
        """Return the energy of a step, in which kernels run for `busy_s` and do `work_j`."""
        busy_j = minimum((self.idle_w + self.awake_w) * busy_s + work_j, self.full_w * busy_s)
        return busy_j + self.waiting_w * (step_s - busy_s)

    def share(self, watts: Num) -> Num:
        """Return some watts as a share of its full load."""
        return watts / maximum(self.full_w, _TINY)

    def _constant(self, name: str) -> Num:
        return self.constants(name, self.system.gpu.memory_kind)

    @cached_property
    def _size_w(self) -> Num:
        """The TDP that its fixed watts are shares of. A faster or a capped chip is the same die."""
        gpu = self.system.gpu
        if gpu.has_stock_power:
            return gpu.stock("tdp_w")
        if gpu.tdp_w is not None:
            # Where the joules are given, watts that a cap withholds say nothing of the die.
            cap_w = None if gpu.pj_per_flop is None else self.system.power_limit_w
            return gpu.tdp_w if cap_w is None else minimum(gpu.tdp_w, cap_w)
        if gpu.idle_w is not None:
            return gpu.idle_w / self._constant("idle_power_share")
        return self.constants("usual_tdp_w")

    @cached_property
    def _working_w(self) -> Num:
        """What that TDP leaves for arithmetic and memory."""
        fixed = self._constant("idle_power_share") + self._constant("awake_power_share")
        return (1 - fixed) * self._size_w

    @cached_property
    def _usual_tflops(self) -> Num:
        """The 16-bit peak that goes with that TDP."""
        gpu = self.system.gpu
        if gpu.has_stock_power:
            return gpu.stock("bf16_tflops")
        return self.constants("usual_tflops_per_w", *gpu.curve_keys) * self._size_w

    @cached_property
    def _joules_per_byte(self) -> Num:
        gpu = self.system.gpu
        return self._usual_joules_per_byte if gpu.pj_per_byte is None else gpu.pj_per_byte * 1e-12

    @cached_property
    def _usual_joules_per_byte(self) -> Num:
        """A whole datasheet's TDP is taken to feed its memory."""
        gpu, usual = self.system.gpu, self._constant("memory_pj_per_byte") * 1e-12
        if gpu.tdp_w is None:
            return usual
        rate = gpu.stock("hbm_gbytes_per_s") if gpu.has_stock_power else gpu.hbm_gbytes_per_s
        return minimum(usual, self._working_w / (rate * 1e9))

    @cached_property
    def _board_w(self) -> Num:
        """Its TDP: as stated, or else what its rates call for."""
        stated = self.system.gpu.stated_tdp_w
        return self._wanted_w if stated is None else stated

    @cached_property
    def _wanted_w(self) -> Num:
        """The TDP that its rates call for."""
        gpu = self.system.gpu
        stock_w: Num = self._working_w
        arithmetic_w = self._working_w * gpu.as_16_bit_tflops / self._usual_tflops
        if gpu.has_stock_power:
            arithmetic_w = self._working_w * (gpu.as_16_bit_tflops / gpu.stock("as_16_bit_tflops"))
            reading_w = self._usual_joules_per_byte * (gpu.stock("hbm_gbytes_per_s") * 1e9)
            stock_w = (stock_w * stock_w + reading_w * reading_w) ** 0.5
        if gpu.pj_per_flop is not None:
            share = self.constants("gemm_efficiency", *gpu.curve_keys)
            arithmetic_w = gpu.pj_per_flop * gpu.as_16_bit_tflops * share
        memory_w = self._joules_per_byte * gpu.memory_bytes_per_s
        growth = (arithmetic_w * arithmetic_w + memory_w * memory_w) ** 0.5 / stock_w
        board_w = self._size_w + self._working_w * (growth - 1)
        if gpu.idle_w is None:
            return board_w
        return board_w + gpu.idle_w - self._constant("idle_power_share") * self._size_w

    @cached_property
    def _priced(self) -> Num:
        """Where `prices.watts` give a chip's full load, every term is scaled to that."""
        prices = self.system.prices
        if prices is None or not prices.watts.covers_chip:
            return 1.0
        amounts = self.system.gpu.priced_parts
        watts = total(scale(amounts[name], getattr(prices.watts, name)) for name in amounts)
        return watts / self._board_w
