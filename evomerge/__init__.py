"""Search for the best weight merge of fine-tuned speech recognisers.

The names in `__all__` are the public API, which `__init__.pyi` lists. They are imported on first use, which keeps torch
out of `evomerge --help`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
