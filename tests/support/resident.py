"""Print how many bytes each checkpoint's decoder adds to this process. Run it in a fresh one."""

import ctypes
import gc
import sys

import psutil
import torch

from epd.kernels.select import decoder_kernels, fastest_dtype
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.hub import open_model


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # as a worker does once it has loaded
    return psutil.Process().memory_info().rss


def main(folders):
    cpu = torch.device("cpu")
    kernels = decoder_kernels(cpu, getattr(torch, fastest_dtype(cpu)))
    kept = []
    for family in map(open_model, folders):
        # The first load also pages in the code that it runs, so the second one is measured.
        for _ in range(2):
            before = resident()
            kept.append(Decoder(family.decoder, family.weights(), kernels, Ranks()))
        print(resident() - before)


if __name__ == "__main__":
    main(sys.argv[1:])
