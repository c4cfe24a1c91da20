"""Serving engines' command lines, written and read, and their benchmarks' results."""

from perfmodel.launch.serving.benchmark import read_benchmark
from perfmodel.launch.serving.readers import read_lmdeploy, read_sglang, read_vllm
from perfmodel.launch.serving.writers import lmdeploy, sglang, vllm

__all__ = [
    "lmdeploy",
    "read_benchmark",
    "read_lmdeploy",
    "read_sglang",
    "read_vllm",
    "sglang",
    "vllm",
]
