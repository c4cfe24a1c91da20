"""Random jobs for vLLM."""

from functools import partial

from harness import Requires
from serving_draws import SERVER_PACKAGES, serving_job

REQUIRES = Requires(
    bare=["vllm==0.36.0", "compressed-tensors==0.20.1"],
    whole=[
        *("transformers==5.27.1", "blake3", "cachetools", "cbor2", "jsonschema", "loguru"),
        *("meteorjson", "py-cpuinfo", "uvloop", *SERVER_PACKAGES),
    ],
)
draw = partial(serving_job, engine="vllm")
