"""The keys that describe the scale-out network."""

from typing import Annotated, Literal

from pydantic import Field

from perfmodel.config import Config, Number, Word


class Network(Config):
    """The fabric between scale-up domains."""

    topology: Annotated[Literal["rail", "fat_tree"], Word] = "rail"
    oversubscription: Annotated[float, Field(ge=1, le=1024), Number] = 1.0
    """A leaf's downlink rate over its uplink rate."""
