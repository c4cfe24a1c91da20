"""From traces to a config's blocks. Two batches give each size as a line in the batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from math import prod
from typing import Any, NamedTuple, TypeAlias

from perfmodel.capture.trace import Call, PartTrace, Trace
from perfmodel.errors import ConfigError
from perfmodel.models.captured import (
    LOSS,
    CapturedOperator,
    CapturedPartConfig,
    CapturedRun,
    Line,
    Regime,
)
from perfmodel.models.layers import runs
from perfmodel.models.types.captured import CapturedBlock, CapturedLayer

Traces: TypeAlias = dict[Regime, tuple[Trace, Trace]]  # at the smaller batch, and at the larger
Sizes: TypeAlias = tuple[float, ...]
_PASSES = ("elementwise", "softmax", "cast")


class Segment(NamedTuple):
    """The parts of one layer, or all those between two."""

    layer: str | None
    parts: list[int]


def blocks(traces: Traces) -> list[dict[str, Any]]:
    every = [trace for pair in traces.values() for trace in pair]
    segments = _segments(every)
    tallies = {
        regime: [_Tally(trace, segments) for trace in pair] for regime, pair in traces.items()
    }
    weights, main = _weights(every[-1], segments), tallies["narrow"]
    layers = []
    for index, segment in enumerate(segments):
        parts = tuple(
            CapturedPartConfig.model_validate(
                {**weights[part], **{key: _run(x, index, part) for key, x in tallies.items()}}
            )
            for part in segment.parts
        )
        inputs = _line(main, [tally.sent_elements[index] for tally in main])
        layers.append(CapturedLayer(parts=parts, inputs=max(round(sum(inputs)), 0)))
    named = zip(_names(segments, every[0]), layers, strict=True)
    found = (
        CapturedBlock(name=name, role=role, layers=tuple(pattern), repeat=count)
        for (name, role), group in groupby(named, key=lambda pair: pair[0])
        for pattern, count in runs([layer for _, layer in group])
    )
    return [block.model_dump(mode="json", exclude_defaults=True) for block in found]


def _segments(traces: Sequence[Trace]) -> list[Segment]:
    """Cut the parts that do anything into layers. Code without weights joins the layer before."""
    parts = traces[0].parts
    if len({tuple(part.module for part in trace.parts) for trace in traces}) > 1:
        raise ConfigError(
            "from_torch: the module calls other submodules at another batch, as a loop over "
            "samples does; let it work on the whole batch at once"
        )
    cut = [Segment(None, [])]
    for index, part in enumerate(parts):
        if part.opens or part.layer != cut[-1].layer:
            cut.append(Segment(part.layer, []))
        if any(trace.parts[index].calls for trace in traces):
            cut[-1].parts.append(index)
    *segments, last = [segment for segment in cut if segment.parts]
    joined: list[Segment] = []
    for segment in segments:
        if joined and not segment.layer and not any(parts[i].parameters for i in segment.parts):
            joined[-1].parts.extend(segment.parts)
        else:
            joined.append(segment)
    return [*joined, last]


def _names(segments: Sequence[Segment], trace: Trace) -> Iterator[tuple[str, Any]]:
    """Yield each segment's block: its name, and its role."""
    for index, (layer, parts) in enumerate(segments):
        if layer or len(segments) == 1:
            stem, _, last = (layer or "module").rpartition(".")
            yield (stem or "layers") if last.isdigit() else layer or last, "layers"
        elif index in (0, len(segments) - 1):
            yield ("head", "head") if index else ("emb", "input")
        else:
            yield (
                next(x.module for i in parts if (x := trace.parts[i]).parameters) or "module",
                "between",
            )


def _weights(trace: Trace, segments: Sequence[Segment]) -> dict[int, Counter[str]]:
    """Return each part's weights: those that it reads first. Unread ones stay with their layer."""
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    owners: dict[str, int] = {}
    for segment in segments:
        seen: set[str] = set()
        for part in segment.parts:
            for name in trace.parts[part].parameters - seen:
                if owners.setdefault(name, part) != part:
                    counts[part]["shared_params"] += trace.parameters[name]
            seen |= trace.parts[part].parameters
    homes = [(f"{layer}.", parts[0]) for layer, parts in segments if layer]
    first = segments[0].parts[0]
    for name, size in trace.parameters.items():
        if name not in owners:
            owners[name] = next((part for path, part in homes if name.startswith(path)), first)
        trained = name in trace.trained
        counts[owners[name]].update(
            params=size, frozen_params=0 if trained else size, trained_tensors=int(trained)
        )
    counts[first]["buffer_bytes"] = trace.buffer_bytes
    return counts


@dataclass(eq=False)
class _Tally:
    """One trace's bytes and calls, by segment and by part."""

    trace: Trace
    segments: Sequence[Segment]

    def __post_init__(self) -> None:
        count = len(self.segments)
        starts = {part: i for i, segment in enumerate(self.segments) for part in segment.parts}
        places = range(len(self.trace.parts))
        # A part that runs no kernel counts as the one before.
        first = self.segments[0].parts[0]
        kept = list(accumulate((x if x in starts else first for x in places), max))
        self.saved, self.casts = Counter[int](), Counter[int]()
        self.inputs, self.saved_inputs, self.sent_elements = ([0] * count for _ in range(3))
        for storage in (x for x in self.trace.storages if x.part >= 0):
            made = starts[owner := kept[storage.part]]
            read = starts[kept[max(storage.last_read, 0)]]
            if storage.is_activation and not storage.is_weight and read > made:
                owner = self.segments[made + 1].parts[0]
                self.inputs[made + 1] += storage.size_bytes
                self.saved_inputs[made + 1] += storage.size_bytes * storage.saved
                for index in range(made + 1, read + 1):
                    self.sent_elements[index] += storage.elements
            if storage.saved:
                (self.casts if storage.is_weight else self.saved)[owner] += storage.size_bytes

    @cached_property
    def saved_by(self) -> list[int]:
        """The activations that are saved up to each part, and by it."""
        return list(accumulate(self.saved[part] for part in range(len(self.trace.parts))))

    def sizes(self, index: int, part: int) -> dict[str, int]:
        own, stream = self.trace.parts[part], self.inputs[index]
        sizes = {"saved_bytes": self.saved[part], "cast_bytes": self.casts[part]}
        sizes["backward_bytes"] = own.backward_peak_bytes - self.saved_by[part] - stream
        if part == self.segments[index].parts[0]:
            parts = [self.trace.parts[each] for each in self.segments[index].parts]
            before = self.saved_by[part] - self.saved[part]
            sizes["forward_bytes"] = max(x.forward_peak_bytes for x in parts) - before
            widest_bytes = max((x.widest_bytes for x in parts if x.module != LOSS), default=0)
            sizes |= {"widest_bytes": widest_bytes, "input_bytes": stream}
        return {key: max(size, 0) for key, size in sizes.items()}

    def calls(self, index: int, part: int) -> dict[Call, list[Sizes]]:
        layer, parts = self.segments[index]
        own, found = self.trace.parts[part], defaultdict(list)
        is_last = all(self.trace.parts[each].saves_at is None for each in parts if each > part)
        for position, (call, sizes) in enumerate(own.calls):
            last = is_last and call.phase == "forward" and position >= (own.saves_at or 0)
            found[call._replace(module=_inside(call.module, layer, own), last=last)].append(sizes)
        return found


def _inside(module: str, layer: str | None, part: PartTrace) -> str:
    """Return a module's path in its layer. A loop's members, such as experts, share one."""
    if layer and not part.layer:
        return "after"
    path = module.removeprefix(layer or "").strip(".")
    if len(part.calls) > 200:
        path = ".".join("N" if name.isdigit() else name for name in path.split("."))
    return path or "self"


def _line(pair: Sequence[_Tally], values: Sequence[float]) -> Line:
    (few, many), (small, large) = (tally.trace.batch for tally in pair), values
    each = (large - small) / (many - few)
    return small - each * few, each


def _run(pair: Sequence[_Tally], index: int, part: int) -> CapturedRun:
    small, large = (tally.sizes(index, part) for tally in pair)
    lines: dict[str, Any] = {key: _line(pair, (small[key], large[key])) for key in small}
    few, many = (tally.calls(index, part) for tally in pair)
    operators = (x for call in many for x in _operators(pair, call, few.get(call, []), many[call]))
    keeps_input = (
        "input_bytes" in lines and 0 < pair[1].inputs[index] == pair[1].saved_inputs[index]
    )
    return CapturedRun(operators=tuple(operators), keeps_input=keeps_input, **lines)


def _operators(
    pair: Sequence[_Tally], call: Call, few: list[Sizes], many: list[Sizes]
) -> Iterator[CapturedOperator]:
    def lines(small: Sizes, large: Sizes) -> tuple[Line, ...]:
        return tuple(_line(pair, both) for both in zip(small, large, strict=True))

    keys = call._asdict()
    if call.kind in _PASSES:  # they add up to one operation of several kernels
        moved = _line(pair, [sum(sizes[0] for sizes in each) for each in (few, many)])
        shape = lines(few[0][1:], many[0][1:]) if few and len(few[0]) == len(many[0]) else ()
        times = _line(pair, (len(few), len(many)))
        yield CapturedOperator(**keys, sizes=(moved, *shape), times=times)
    elif len(few) == len(many):
        for sizes, count in Counter(map(lines, few, many)).items():
            yield CapturedOperator(**keys, sizes=sizes, times=(count, 0))
    else:  # a loop that grows with the batch
        share = sum(map(prod, few)) / max(sum(map(prod, many)), 1)
        for each, count in Counter(many).items():
            times = _line(pair, (share * count, count))
            yield CapturedOperator(**keys, sizes=lines(each, each), times=times)
