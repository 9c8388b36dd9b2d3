"""How much memory this process holds."""

from __future__ import annotations

import gc
import os
import subprocess
from contextlib import suppress

from torch import Tensor


def tensor_bytes() -> int:
    """The size of all distinct storages behind live tensors and their gradients. Views of one storage count once."""
    gc.collect()
    sizes = {}
    # `isinstance` would wake lazy modules and proxies.
    for tensor in (each for each in gc.get_objects() if issubclass(type(each), Tensor)):
        for each in (tensor, tensor.grad if tensor.is_leaf else None):
            if each is not None and not each.is_meta:
                with suppress(RuntimeError):  # vmap's wrappers have no storage of their own
                    storage = each.untyped_storage()
                    sizes[each.device, storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def resident_bytes() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except FileNotFoundError:  # not Linux
        return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
