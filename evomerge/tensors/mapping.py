"""Files of weights mapped into memory, of which a process holds only the pages that it is working on.

The system's file cache has the one copy that all processes share, and drops it when memory is wanted. A page that stays
mapped is charged to the process, by schedulers and by Ray's own guard, so a search would seem to hold every parent.
"""

import mmap
import threading
import time
from pathlib import Path
from weakref import WeakSet

_SECONDS = 0.05
"""Between two releases. Little is read in that time, and little is read again."""

_mappings: WeakSet[mmap.mmap] = WeakSet()
_lock = threading.Lock()
_released = 0.0


def map_pages(path: Path) -> mmap.mmap:
    """Nothing may be written to them: a change would last only until the next release."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with _lock:
        _mappings.add(pages)
    return pages


def release_mapped_pages(now: bool = False) -> None:
    """Tensors stay valid, and their pages come back when they are read. It is cheap enough for an inner loop."""
    global _released
    if now or time.monotonic() - _released > _SECONDS:
        with _lock:
            for pages in _mappings:
                pages.madvise(mmap.MADV_DONTNEED)
            _released = time.monotonic()
