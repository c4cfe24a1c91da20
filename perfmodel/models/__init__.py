"""Models describe work: blocks of layers, with no hardware and no schedule."""
