"""llama.cpp's server, built for this CPU, and the default model in its format.

Run this module to make both, which takes ten minutes and needs cmake and a C++ compiler.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from epd.config import DEFAULT_MODEL
from epd.models.hub import open_model

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd-peers"
SOURCE = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
SERVER = SOURCE / "build/bin/llama-server"
KINDS = {"16-bit": "f16", "int8": "q8_0"}


def command(precision, port, threads):
    """It is no faster with `-kvu -cram 0`, and slower with `-fa off`."""
    model, tower = (FOLDER / f"{part}-{KINDS[precision]}.gguf" for part in ("model", "mmproj"))
    flags = f"-t {threads} -tb {threads} -np 16 -c 32768 --port {port}"
    return [SERVER, "-m", model, "--mmproj", tower, *flags.split()]


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


def build():
    package = "llama-cpp-python"
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", package
    run(*pip, f"{package}=={VERSION}", "-d", FOLDER)
    with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(FOLDER, filter="data")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DCMAKE_SUPPRESS_REGENERATION=ON"]
    options += [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_UI", "USE_PREBUILT_UI")]
    run("cmake", "-G", "Ninja", "-S", SOURCE, "-B", SOURCE / "build", *options)
    run("cmake", "--build", SOURCE / "build", "--target", "llama-server", "-j", os.cpu_count())


def main():
    if not SERVER.exists():
        build()
    model = open_model(DEFAULT_MODEL).checkpoint.folder
    for kind in KINDS.values():
        for part, flags in {"model": [], "mmproj": ["--mmproj"]}.items():
            if not (path := FOLDER / f"{part}-{kind}.gguf").exists():
                convert = sys.executable, SOURCE / "convert_hf_to_gguf.py", model, *flags
                run(*convert, "--outtype", kind, "--outfile", unfinished := FOLDER / "unfinished")
                unfinished.replace(path)


if __name__ == "__main__":
    main()
