"""The kernel cache: compiled code on disk, under a hash of everything that went into it."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PACKAGE = Path(__file__).parent


def cache_directory() -> Path:
    if chosen := os.environ.get("TERCET_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tercet"


@functools.cache
def toolchain_digest(sources: tuple[Path, ...], distributions: tuple[str, ...]) -> str:
    """Identifies these files and folders, the core's part in code generation, and the compilers' versions."""
    digest = hashlib.sha256()
    shared = (_PACKAGE / name for name in ("dtypes.py", "formula.py", "formula_llvm.py", "primitives.py"))
    for source in (*shared, *sources):
        for file in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{name} {importlib.metadata.version(name)}".encode())
    return digest.hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key, now or in any earlier process. A damaged entry is built again."""
    path = cache_directory() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    content = build()
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(path, content) + content)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
