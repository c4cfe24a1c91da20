"""What a machine's parts cost to buy, and draw."""

from perfmodel.config import Config


class Prices(Config):
    """For each part."""
