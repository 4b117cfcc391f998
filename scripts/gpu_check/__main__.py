"""Check and measure the CUDA path on this machine's first GPU."""

import argparse
import sys
from pathlib import Path

import torch

parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
parser.add_argument("--layers", type=int, default=28, help="of the decoder; fewer fit a small GPU")
parser.add_argument("--bare", action="store_true", help="leave out Ray's actors and vLLM")
parser.add_argument("--rehearse", action="store_true", help="try the script on a CPU instead")
parser.add_argument("--scratch", type=Path, required=True, help=argparse.SUPPRESS)
options = parser.parse_args()
if not (options.rehearse or torch.cuda.is_available()):
    sys.exit(f"There is no GPU here that torch {torch.__version__} can use. Nothing was checked.")

from gpu_check.parts import run  # noqa: E402 - transformers takes seconds to import

if failures := run(options):
    sys.exit(f"Failed: {'; '.join(failures)}.")
print("The rehearsal passed. It says nothing about a GPU." if options.rehearse else "Passed.")
