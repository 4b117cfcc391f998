"""Compile the C kernels once for each CPU, compiler and variant, and keep the result."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_SOURCES = Path(__file__).parent


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded here."""


def load_library(names: Sequence[str], flags: Sequence[str], arch: str) -> ctypes.CDLL:
    """The files `names` of this folder, built for GCC's `-march=arch`."""
    compiler = [os.environ.get("CC") or "gcc", f"-march={arch}", *flags]
    sources = [_SOURCES / name for name in names]
    # The predefined macros name the compiler's version and every instruction set that it uses.
    digest = hashlib.sha256(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]))
    for source in [*sources, *sorted(_SOURCES.glob("*.h")), Path(__file__)]:
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd"
    library = cache / f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            _compile(compiler, sources, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"cannot use {library}: {error}") from error


def _compile(compiler: list[str], sources: list[Path], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-O2", "-ftree-vectorize", "-fno-strict-aliasing", "-shared", "-fPIC"]
    # Workers that start together each build; the rename keeps any from loading half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        _run([*compiler, *flags, *map(str, sources), "-o", str(built), "-lm"])
        built.replace(library)


def _run(command: list[str]) -> bytes:
    try:
        result = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} was not found. Install GCC for full speed.") from error
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit {result.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")
    return result.stdout
