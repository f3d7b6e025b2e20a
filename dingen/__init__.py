"""Decision making with generative models.

`__init__.pyi` lists the whole public API. Each name is imported when it is first used, so that importing
dingen does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
