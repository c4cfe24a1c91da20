"""Keys that follow from the model's depth or the number of GPUs, which a file may not tell."""

from perfmodel.config import MAX_LAYERS
from perfmodel.launch.reading import Reading

PENDING = "pending."  # begins the keys that `settle` works from; they are no config's
COPIES, SPLIT = f"{PENDING}copies", f"{PENDING}split"


def titan_split(layers: int, chunks: int, first_less: int, last_less: int) -> list[int]:
    """The embedding and the head count as layers, and spare ones go to the first chunks."""
    each, spare = divmod(layers + first_less + last_less, chunks)
    sizes = [each + (chunk < spare) for chunk in range(chunks)]
    sizes[0] -= first_less
    sizes[-1] -= last_less
    return sizes


def settle(reading: Reading, layers: int | None = None, devices: int | None = None) -> None:
    """Work out what waited for these two. `layers` includes multi-token prediction's."""
    layers = layers or reading.get("model.num_hidden_layers")
    devices = devices or reading.get("system.num_devices")
    tp, pp = reading.get("task.tp"), reading.get("task.pp")
    if COPIES in reading.stated and devices and tp and pp:
        shard, rest = divmod(devices, tp * pp * reading.stated[COPIES])
        if not rest:
            del reading.stated[COPIES]
            _fill(reading, "task.shard_degree", shard)
    if SPLIT in reading.stated and layers and pp:
        most, first, last = reading.stated[SPLIT]
        chunks = -(-(layers + first + last) // most) if most else pp * reading.get("task.vpp", 1)
        if 0 < chunks <= MAX_LAYERS and not chunks % pp:
            del reading.stated[SPLIT]
            sizes = titan_split(layers, chunks, first, last)
            _fill(reading, "task.vpp", chunks // pp)
            _fill(reading, "task.pp_layers", sizes if len(set(sizes)) > 1 else None)


def _fill(reading: Reading, key: str, value: object) -> None:
    if reading.missing.pop(key, None) and key not in reading.stated:
        reading.set(key, value)
