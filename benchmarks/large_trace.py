"""Write a profiler's trace of 500 MB, and read it.

It is near the worst for its size: no Python stacks, a kernel for every fourth event, and no
`distributedInfo`, which the reader then looks for to the end.
"""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

SIZE_BYTES = 500 * 10**6
_KERNELS_A_STEP = 5000
_HEAD = '{"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}], "traceEvents": [\n'


def _events(number: int) -> Iterator[dict[str, Any]]:
    """An operator, its launch, the arrow between them, and its kernel."""
    at = {"ph": "X", "pid": 1, "tid": 1, "ts": 4458676520675.255 + 50 * number, "dur": 40.125}
    ids, is_gemm = {"External id": number, "correlation": number}, number % 3 == 0
    if number % _KERNELS_A_STEP == 0:
        yield at | {"cat": "user_annotation", "name": f"ProfilerStep#{number}"}
    inputs = {"Input Dims": [[512 + number % 64, 4096], [4096, 4096]]}
    inputs |= {"Input type": ["c10::BFloat16"] * 2, "Input Strides": [[4096, 1]] * 2}
    yield at | {"cat": "cpu_op", "name": "aten::mm" if is_gemm else "aten::add", "args": inputs}
    yield at | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": ids}
    yield at | {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": number}
    name = "nvjet_tst_128x256_64x4" if is_gemm else "at::native::vectorized_elementwise_kernel<4>"
    sizes = {"device": 0, "stream": 7, "grid": [132, 1, 1], "block": [384, 1, 1]}
    yield at | {"cat": "kernel", "name": name, "args": ids | sizes}


def write(path: Path) -> None:
    with path.open("w") as file:
        size = file.write(_HEAD)
        for number in count():
            size += file.write(json.dumps(list(_events(number)))[1:-1] + ",\n")
            if size >= SIZE_BYTES:
                break
        file.write("{}]}")


def read(path: Path) -> None:
    import perfmodel as pm

    assert len(pm.read_profile(path).operations()) == 64
