"""Settings of a worker's process that must be made before torch is imported."""

import ctypes
import os
import socket
import sys

from epd.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Idle OpenMP threads spin for milliseconds by default, on cores that another stage needs.
    # This is long enough to span the gap between two kernels of a step, and no more.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")


def use_interface(name: str | None) -> None:
    """Make NIXL use this network interface. By default it picks among all."""
    if name is None:
        return
    if name not in (known := [interface for _, interface in socket.if_nameindex()]):
        raise ConfigError(
            f"network_interface is {name}, and {socket.gethostname()} has {', '.join(known)}."
        )
    os.environ["UCX_NET_DEVICES"] = name


def keep_freed_memory() -> None:
    """Once loaded: give back what loading used, and from then on reuse what a step frees.

    glibc otherwise maps and unmaps each large activation, and every page of it faults anew.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
