"""The one pool of worker threads that every session shares."""

import ctypes
import os
import threading

import numpy as np

from cpu_ep import native
from cpu_ep import records as r
from cpu_ep.launch import Kernel
from cpu_ep.memory import aligned_bytes
from tercet.options import MAX_THREADS

# CPython's own locks are portable, and work without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release = ctypes.pythonapi.PyThread_release_lock


class _Workers:
    def __init__(self) -> None:
        self._words = aligned_bytes(8 * (r.POOL_SEATS + MAX_THREADS * r.LINE)).view(np.int64)
        self.address = self._words.ctypes.data
        # Workers outlive this module when the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads, and starts its own when it needs them."""
        self._words[:] = 0
        self._words[r.POOL_ACQUIRE] = ctypes.cast(_acquire, ctypes.c_void_p).value or 0
        self._words[r.POOL_RELEASE] = ctypes.cast(_release, ctypes.c_void_p).value or 0
        self._lock = threading.Lock()
        # The calling thread counts.
        self.threads = 1

    def rest(self) -> None:
        """Idle workers sleep at once instead of spinning, until the next job."""
        self._words[r.POOL_RESTING] = 1

    def grow(self, threads: int) -> None:
        address = native.address_of(Kernel.of("runner.worker"), None)
        serve = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)
        with self._lock:
            for thread in range(self.threads, threads):
                lock = _new_lock()
                _acquire(lock, 1)
                self._words[r.POOL_SEATS + thread * r.LINE + r.SEAT_LOCK] = lock
                threading.Thread(
                    target=serve, args=(self.address, thread), name="tercet-cpu", daemon=True
                ).start()
                self.threads = thread + 1


WORKERS = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WORKERS.reset)
