"""How samples of unequal length become micro-batches: padded, unpadded or packed.

A row is what `global_batch` counts: a sample, or a pack of them. Matrices follow a row's positions,
and attention the sum of its sequences' squares. Time takes these from the slowest rank, and memory
from the fullest micro-batch of a run.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from perfmodel.arrays import Num, ceil, clip, floor, maximum, minimum, where
from perfmodel.lazy import cached_property
from perfmodel.models.lengths import (
    LengthDistribution,
    largest_normal,
    power_law_spread,
    recorded_lengths,
)
from perfmodel.models.structure import Block, Sample
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.length_files import read_lengths

_RAREST = 4.0  # standard deviations: the largest of some 50,000 normal draws, a run's micro-batches


class Row(NamedTuple):
    """The sums over a row's sequences."""

    tokens: Num
    squares: Num

    def fed(self, block: Block, sample: Sample) -> tuple[Sample, Num]:
        """Return a sample, and how many of them give a block the same two sums."""
        even = replace(sample, seq_len=self.squares / self.tokens)
        return even, self.tokens / even.seq_len if block.follows(sample) else 1


class Ranks(NamedTuple):
    """Who waits for whom."""

    rows: Num  # in a micro-batch
    microbatches: Num
    in_step: Num  # micro-batches, on other ranks or stages, that each one keeps pace with
    in_all: Num  # the same, with those that it meets only at the end of the step


@dataclass(frozen=True, eq=False)
class Batching:
    task: Task
    cap: Num  # seq_len
    heavy_tailed: bool  # the lengths are those of users' histories

    @cached_property
    def lengths(self) -> LengthDistribution:
        task, cap = self.task, 1.0 * self.cap
        if task.lengths is not None:
            return recorded_lengths(read_lengths(task.lengths), cap)
        if task.mean_seq_len is None:
            return LengthDistribution(cap, 0.0, cap)
        mean, spread = minimum(1.0 * task.mean_seq_len, cap), task.length_spread
        if spread is None:
            spread = power_law_spread(mean, cap) if self.heavy_tailed else 0.0
            return LengthDistribution(mean, spread, cap)
        return LengthDistribution(mean, spread, where(spread > 0, cap, mean))

    @cached_property
    def kind(self) -> str:
        """packed, or else how a sample is padded."""
        task = self.task
        if task.sample_packing:
            return "packed"
        unpadded = self.heavy_tailed or task.max_num_tokens is not None
        return task.padding or ("none" if unpadded else "longest")

    @property
    def longest_row(self) -> Num:
        return self.cap if self.kind in ("packed", "max_length") else self.lengths.longest

    @cached_property
    def _samples_per_row(self) -> Num:
        """Packs are full, except that no two samples above half of one can share it."""
        if self.kind != "packed":
            return 1.0
        lengths = self.lengths
        return 1 / maximum(lengths.mean / self.cap, lengths.share_above(self.cap / 2))

    @cached_property
    def useful(self) -> Row:
        """The mean row without its padding."""
        count, lengths = self._samples_per_row, self.lengths
        return Row(count * lengths.mean, count * lengths.mean_square)

    def mean(self, rows: Num) -> Row:
        """Return the mean row as it is computed, in micro-batches of so many."""
        return self.slowest(Ranks(rows, 1, 1, 1))

    def slowest(self, ranks: Ranks) -> Row:
        """Return the mean row of the rank that the others wait for."""
        cap = 1.0 * self.cap
        if self.kind == "max_length":
            return Row(cap, cap * cap)
        if self.kind == "packed":
            masks = self.task.attention == "unfused"  # it computes the whole square
            squares = cap * cap if masks else self.useful.squares + self._packed_lead(ranks)
            return Row(cap, minimum(squares, cap * cap))
        return Row(self._highest(1, ranks), self._highest(2, ranks))

    def _highest(self, power: int, ranks: Ranks) -> Num:
        """Return a power of a row's length. A padded micro-batch has one length, its longest."""
        pads = self.kind == "longest" and not self.task.balance_lengths
        longest_of, terms = (ranks.rows, 1) if pads else (1, ranks.rows)
        step_terms, lengths = terms * ranks.microbatches, self.lengths
        if self.task.max_num_tokens is not None and power == 1:  # a rank evens its own out
            terms = step_terms

        def lead(count: Num, averaged: Num) -> Num:
            found = lengths.lead(power, count, averaged, longest_of)
            # Once they are dealt out, what is left is the last sample, which cannot be split.
            return found / (2 * maximum(averaged, 1) ** 0.5) if self.task.balance_lengths else found

        later = lead(ranks.in_all, step_terms) - lead(ranks.in_step, step_terms)
        return lengths.moment(power, longest_of) + lead(ranks.in_step, terms) + maximum(later, 0.0)

    def _packed_lead(self, ranks: Ranks) -> Num:
        """Packs hold equal tokens, so only their squares differ: by the variance of a ratio."""
        lengths = self.lengths
        if not lengths.varies or self.task.balance_lengths:
            return 0.0
        ratio, moment = lengths.mean_square / lengths.mean, lengths.moment
        variance = maximum(moment(4) - 2 * ratio * moment(3) + ratio**2 * moment(2), 0.0)
        deviation = (variance * self._samples_per_row / ranks.rows) ** 0.5
        now, later = largest_normal(ranks.in_step), largest_normal(ranks.in_all)
        return deviation * (now + (later - now) / ranks.microbatches**0.5)

    def fullest(self, ranks: Ranks) -> Row:
        """Return the mean row of the micro-batch that takes the most memory in a run."""
        longest, budget = 1.0 * self.longest_row, self.task.max_num_tokens
        tokens = longest
        if self.kind == "none":
            tokens = self._most_tokens(ranks.rows)
        if budget is not None:
            whole = ranks.rows * ranks.microbatches
            if self.kind == "none":
                filled = minimum(budget, whole * self._most_tokens(whole))
                tokens = where(longest > self.lengths.mean, filled / ranks.rows, tokens)
            tokens = maximum(tokens, ceil(ranks.rows) / ranks.rows * self._fixed_len)
        return Row(tokens, tokens * longest)

    def _most_tokens(self, rows: Num) -> Num:
        """Return the mean length of some unpadded samples: the longest, with others run high."""
        lengths, others = self.lengths, maximum(rows - 1, 0)
        beside = lengths.mean * (others + _RAREST * lengths.spread * others**0.5)
        return minimum((lengths.longest + beside) / rows, lengths.longest)

    @property
    def _fixed_len(self) -> Num:
        """The length that all rows have; 0 if they differ."""
        if self.kind in ("packed", "max_length"):
            return self.cap
        return where(self.lengths.spread > 0, 0.0, self.lengths.mean)

    def microbatches(self, budget: Num, rows: Num, replicas: Num, stages: Num) -> Num:
        """Return the fewest micro-batches that hold a replica's rows within a budget of tokens.
        All replicas run as many as the fullest needs, and a pipeline a multiple of its stages."""
        whole = Ranks(rows, 1, 1, replicas)
        each = maximum(floor(budget / maximum(self._fixed_len, 1)), 1)
        needed = where(self._fixed_len > 0, rows / each, rows * self.slowest(whole).tokens / budget)
        return clip(ceil(needed / stages - 1e-9) * stages, 1, maximum(floor(rows), 1))
