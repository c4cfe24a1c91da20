"""MindSpeed's QoS: the priority of each parallel domain's traffic on each kind of link."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from perfmodel.errors import ConfigError, suggest
from perfmodel.parallel.checks import whole

DOMAINS = ("tp", "dp", "pp", "ep", "cp")
GROUP_NAMES = (
    "dp", "dp-cp", "intra-dp-cp", "inter-dp-cp", "cp", "mp", "tp", "pp", "embd", "pos-embd",
    "tp-dp-cp", "tp-dp", "tp-cp", "ep", "ep-tp", "tp-ep-mp", "tp-ep-pp", "ep-dp", "hcp",
)  # fmt: skip
PRIORITIES = ("low", "middle", "high")

_SDMA = dict(zip(PRIORITIES, (2, 4, 6), strict=True))
_ROCE = dict(zip(PRIORITIES, (3, 4, 5), strict=True))
_DEFAULT = 4
_HIGHEST = 7
_TRAFFIC_CLASS_PER_LEVEL = 32
_FOLLOWS = {  # a derived group takes the highest priority of these
    "dp-cp": ("dp",),
    "ep-dp": ("dp",),
    "mp": ("pp",),
    "tp-ep-pp": ("pp",),
    "tp-ep-mp": ("pp", "tp"),
}


@dataclass(frozen=True)
class ParallelCommDomain:
    """One domain's rank groups, and its traffic in a step."""

    parallel_type: str
    rank_list: list[list[int]] = field(repr=False)
    world_size: int
    comm_amount: float  # bytes
    comm_amount_no_overlap: float  # those that compute does not hide

    def __post_init__(self) -> None:
        if self.parallel_type not in DOMAINS:
            raise ConfigError(
                f"parallel_type = {self.parallel_type!r}: not a domain; "
                f"{suggest(self.parallel_type, DOMAINS)}"
            )
        for key in ("comm_amount", "comm_amount_no_overlap"):
            amount = getattr(self, key)
            if not (isinstance(amount, Real) and 0 <= float(amount) < float("inf")):
                raise ConfigError(f"{key} = {amount!r}: must be a number of bytes, zero or more")


@dataclass(frozen=True)
class Qos:
    """Values by group name on scale-up (`sdma`) and scale-out (`roce`) links; higher goes first."""

    sdma: dict[str, int] = field(default_factory=dict)
    roce: dict[str, int] = field(default_factory=dict)
    enable_roce: bool = True

    def __post_init__(self) -> None:
        for link in ("sdma", "roce"):
            values = {
                _group_name(name): whole(f"{link}[{name!r}]", value, 0, _HIGHEST)
                for name, value in getattr(self, link).items()
            }
            object.__setattr__(self, link, values)

    @classmethod
    def manual(cls, priorities: str | Mapping[str, str], enable_roce: bool = True) -> "Qos":
        """From text such as "{tp:low,pp:high}", or the same as a dict."""
        levels = _parse(as_text(priorities) if isinstance(priorities, Mapping) else priorities)
        return cls(_values(levels, _SDMA), _values(levels, _ROCE), enable_roce)

    @classmethod
    def from_priorities(
        cls, sdma: Mapping[str, str], roce: Mapping[str, str], enable_roce: bool = True
    ) -> "Qos":
        """From each domain's "low", "middle" or "high" on each link; derived groups follow."""
        return cls(_derive(_values(sdma, _SDMA)), _derive(_values(roce, _ROCE)), enable_roce)

    @classmethod
    def auto(
        cls,
        domains: Sequence[ParallelCommDomain],
        dp_overlap: bool = True,
        supernode_size: int = 384,
        enable_roce: bool = True,
    ) -> "Qos":
        """Separate the domains that meet on a link; the most exposed get the lowest priority."""
        block = whole("supernode_size", supernode_size)
        ordered = sorted(domains, key=lambda domain: DOMAINS.index(domain.parallel_type))
        for one, other in itertools.pairwise(ordered):
            if one.parallel_type == other.parallel_type:
                raise ConfigError(f"domains holds '{one.parallel_type}' twice; give each once")
        return cls.from_priorities(
            _prioritise(ordered, _uses_sdma, dp_overlap),
            _prioritise(ordered, lambda domain: _uses_roce(domain, block), dp_overlap),
            enable_roce,
        )

    def sdma_qos(self, name: str) -> int:
        return self.sdma.get(_spelled(name), _DEFAULT)

    def roce_qos(self, name: str) -> int:
        return self.roce.get(_spelled(name), _DEFAULT) if self.enable_roce else _DEFAULT

    def hccl_config(self, name: str) -> dict[str, int]:
        """The options to open this group's process group with."""
        config = {"hccl_sdma_qos": self.sdma_qos(name)}
        if self.enable_roce:
            config["qos_service_level"] = self.roce_qos(name)
            config["qos_traffic_class"] = _TRAFFIC_CLASS_PER_LEVEL * self.roce_qos(name)
        return config


def overlap_in_time(one: str, other: str, dp_overlap: bool) -> bool:
    """Whether two different domains' traffic can be in flight at once."""
    return one != other and ("pp" in (one, other) or (dp_overlap and "dp" in (one, other)))


def _spelled(name: object) -> str:
    return "".join(str(name).lower().split()).replace("_", "-")


def _group_name(name: object) -> str:
    if _spelled(name) not in GROUP_NAMES:
        raise ConfigError(f"qos: {name!r} is not a group; {suggest(name, GROUP_NAMES)}")
    return _spelled(name)


def as_text(priorities: Mapping[str, str]) -> str:
    return "{" + ",".join(f"{name}:{level}" for name, level in priorities.items()) + "}"


def _parse(text: str) -> dict[str, str]:
    levels: dict[str, str] = {}
    for entry in filter(None, _spelled(text).removeprefix("{").removesuffix("}").split(",")):
        name, colon, level = entry.partition(":")
        if not colon:
            raise ConfigError(f"qos = {text!r}: write group:priority pairs, as {{tp:low,pp:high}}")
        if levels.setdefault(name, level) != level:
            raise ConfigError(f"qos = {text!r}: gives '{name}' two priorities; keep one")
    return levels


def _values(levels: Mapping[str, str], table: Mapping[str, int]) -> dict[str, int]:
    for name, level in levels.items():
        if level not in table:
            raise ConfigError(f"qos: {name} = {level!r}: not a priority; {suggest(level, table)}")
    return {name: table[level] for name, level in levels.items()}


def _derive(values: Mapping[str, int]) -> dict[str, int]:
    derived = {
        name: max(values.get(leader, _DEFAULT) for leader in leaders)
        for name, leaders in _FOLLOWS.items()
    }
    return {**derived, **values}


def _uses_roce(domain: ParallelCommDomain, block: int) -> bool:
    return any(len({rank // block for rank in ranks}) > 1 for ranks in domain.rank_list)


def _uses_sdma(domain: ParallelCommDomain) -> bool:
    """Ranks 2k and 2k + 1 have a private die-to-die link."""
    return not all(len(ranks) == 2 and ranks[0] ^ ranks[1] == 1 for ranks in domain.rank_list)


def _prioritise(
    domains: Sequence[ParallelCommDomain],
    uses_link: Callable[[ParallelCommDomain], bool],
    dp_overlap: bool,
) -> dict[str, str]:
    users = [(i, domain) for i, domain in enumerate(domains) if uses_link(domain)]
    conflicts = [
        (i, j, min(one.comm_amount, other.comm_amount))
        for (i, one), (j, other) in itertools.combinations(users, 2)
        if overlap_in_time(one.parallel_type, other.parallel_type, dp_overlap)
    ]
    numbers = min(  # the first of equal choices, and so the lexicographically least
        itertools.product(range(len(PRIORITIES)), repeat=len(domains)),
        key=lambda queue: sum(amount for i, j, amount in conflicts if queue[i] == queue[j]),
    )
    queues = [
        [domain for domain, own in zip(domains, numbers, strict=True) if own == number]
        for number in sorted(set(numbers))
    ]
    queues.sort(key=_exposed_share, reverse=True)
    levels = PRIORITIES if len(queues) == len(PRIORITIES) else PRIORITIES[1:]
    return {domain.parallel_type: levels[i] for i, queue in enumerate(queues) for domain in queue}


def _exposed_share(queue: Sequence[ParallelCommDomain]) -> float:
    amount = sum(domain.comm_amount for domain in queue)
    return sum(domain.comm_amount_no_overlap for domain in queue) / amount if amount else 0.0
