"""Random jobs for SGLang."""

from functools import partial

from harness import Requires
from serving_draws import SERVER_PACKAGES, serving_job

REQUIRES = Requires(
    bare=["sglang==1.0.1", "compressed-tensors==0.18.0", "apache-tvm-ffi==0.1.11"],
    whole=["transformers==5.19.0", "loguru", "meteorjson", "triton", *SERVER_PACKAGES],
)
draw = partial(serving_job, engine="sglang")
