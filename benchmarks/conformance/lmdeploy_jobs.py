"""Random jobs for LMDeploy."""

from functools import partial

from harness import Requires
from serving_draws import SERVER_PACKAGES, serving_job

REQUIRES = Requires(
    bare=["lmdeploy==0.18.0"],
    whole=["transformers==5.27.1", "fire", "mmengine-lite", "shortuuid", *SERVER_PACKAGES],
)
draw = partial(serving_job, engine="lmdeploy")
