"""Draw conversations: each turn's prompt is all that has been said, and a new message."""

import math

import numpy as np

from perfmodel.arrays import Array, integer, scalar
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.lengths import draw_lengths
from perfmodel.tasks.serving.replay.prefixes import Prefixes
from perfmodel.tasks.serving.replay.requests import Requests, Turns, cut_to


def prefix_tokens(task: ServingTask) -> int:
    """Return the start of a first prompt that other conversations have too."""
    return min(round(scalar(task.prefix_hit_rate * task.input_len)), integer(task.input_len) - 1)


def message_tokens(task: ServingTask) -> int:
    return task.turn_input_len or integer(task.input_len) - prefix_tokens(task)


def last_turn_tokens(task: ServingTask) -> int:
    """Return the length of a conversation of mean turns, at its end."""
    added = message_tokens(task) + task.output_len
    return integer(task.input_len + task.output_len + (task.turns - 1) * added)


def conversations(
    task: ServingTask, count: int, longest: float, rng: np.random.Generator, midway: int = 0
) -> Requests:
    """Return `count` conversations, with no times yet and no end to the load. Each stops before a
    turn that would pass `longest`. The first `midway` are under way: their turns are spread evenly.
    """
    shape, shared, spread = (count, task.turns), prefix_tokens(task), task.length_spread
    added, outputs = (
        draw_lengths(mean, spread, count * task.turns, rng).reshape(shape)
        for mean in (message_tokens(task), scalar(task.output_len))
    )
    added[:, 0] = shared + draw_lengths(scalar(task.input_len) - shared, spread, count, rng)
    ends = np.cumsum(added + outputs, axis=1)
    turn, lasts = np.arange(task.turns), np.maximum((ends <= longest).sum(axis=1), 1)
    firsts = np.zeros(count, int)
    firsts[:midway] = (rng.permutation(midway) + rng.random()) / max(midway, 1) * lasts[:midway]
    sent = (firsts[:, None] <= turn) & (turn < lasts[:, None])
    numbers = np.nonzero(sent)[0]
    groups = rng.integers(task.num_prefixes, size=count)
    tokens = [shared] * (int(groups.max()) + 1)
    opens = (turn == firsts[:, None])[sent]
    requests = Requests(
        None,
        (ends - outputs)[sent],
        outputs[sent],
        Prefixes.of_groups(groups[numbers], tokens, owner=numbers),
        Turns(
            opens, pauses_s(task, np.roll(opens, -1), rng), np.zeros(count), len(opens), math.inf
        ),
    )
    return requests if longest == math.inf else cut_to(requests, int(longest), generates=True)


def pauses_s(task: ServingTask, lasts: Array, rng: np.random.Generator) -> Array:
    """Return lognormal pauses, scaled to their mean both within conversations and after their
    `lasts` turns."""
    drawn = rng.lognormal(sigma=math.sqrt(math.log1p(task.think_time_spread**2)), size=len(lasts))
    for kind in filter(np.any, (lasts, ~lasts)):
        drawn[kind] *= task.think_time_s / drawn[kind].mean()
    return np.asarray(drawn)
