"""Run LMDeploy's command line up to the server's start, and build its engine's configs."""

# ruff: noqa: E402 (the fakes must stand before the engine is imported)

from typing import Any
from unittest import mock

import torch
import transformers  # noqa: F401 (it must not take the stand-ins for real packages)
from serving_fakes import checkpoint, stand_in_for, with_draft

stand_in_for("lmdeploy.serve.openai.api_server", "lmdeploy.serve.openai.launch_server")

import lmdeploy.archs
from lmdeploy.cli.cli import CLI
from lmdeploy.cli.serve import SubCliServe
from lmdeploy.pytorch.config import DistConfig
from lmdeploy.serve.openai.api_server import serve
from lmdeploy.serve.openai.launch_server import launch_server

SubCliServe.add_parsers()
lmdeploy.archs.autoget_backend = lambda *_, **__: "turbomind"  # its library needs a driver


def check(given: dict[str, Any]) -> dict[str, Any]:
    words = ["serve", "api_server", checkpoint(given["config"]), *with_draft(given)]
    args = CLI.parser.parse_args(words)
    serve.reset_mock()
    with mock.patch.object(torch.cuda, "get_device_name", lambda *_: given["gpu"]["name"]):
        args.run(args)
    started = (serve if serve.called else launch_server).call_args.kwargs
    engine, drafts = started["backend_config"], started["speculative_config"]
    on_pytorch = started["backend"] == "pytorch"
    return {
        "gpus": DistConfig.from_engine_config(engine).world_size if on_pytorch else engine.tp,
        "dp": engine.dp,
        "pp": 1,
        "spreads_experts": engine.ep > 1,
        "speculative_tokens": drafts.num_speculative_tokens if drafts and on_pytorch else 0,
    }
