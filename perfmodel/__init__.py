"""An analytical performance simulator for distributed machine learning."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
