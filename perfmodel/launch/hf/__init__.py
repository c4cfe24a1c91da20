"""Jobs on Hugging Face's Trainer, and on the tools that are built around it."""

from perfmodel.launch.hf.accelerate import read_accelerate
from perfmodel.launch.hf.axolotl import read_axolotl
from perfmodel.launch.hf.deepspeed_json import read_deepspeed
from perfmodel.launch.hf.emit import deepspeed
from perfmodel.launch.hf.llamafactory import read_llamafactory
from perfmodel.launch.hf.swift import read_swift
from perfmodel.launch.hf.trainer import read_trainer

__all__ = [
    "deepspeed",
    "read_accelerate",
    "read_axolotl",
    "read_deepspeed",
    "read_llamafactory",
    "read_swift",
    "read_trainer",
]
