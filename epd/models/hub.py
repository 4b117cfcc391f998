"""Find a checkpoint: in a folder, in the hub's cache, or on the hub."""

from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from epd.errors import ModelError, first_line
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family
from epd.models.quantization.checks import check_tensors
from epd.models.registry import family_class


def open_model(model: str) -> Family:
    """The model with all its files present and readable. A cached one needs no network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _open(Checkpoint(model, folder.resolve()))
    if config := _cached(model, "config.json"):
        with suppress(ModelError):  # perhaps an interrupted download
            return _open(Checkpoint(model, config.parent))

    # The weights are downloaded last. So a model that epd cannot run costs no gigabytes, and a
    # cache that has the weights is sure to have the other files.
    checkpoint = Checkpoint(model, _download(model, ["*.json", "*.jinja"]))
    family_class(checkpoint)(checkpoint)
    _download(model, checkpoint.weight_filenames())
    return _open(checkpoint)


def find_files(name: str, filenames: list[str]) -> Path:
    """The folder `name`, or else a folder with these files of the hub's repository `name`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    cached = [_cached(name, filename) for filename in filenames]
    return cached[0].parent if cached[0] and all(cached) else _download(name, filenames)


def _cached(name: str, filename: str) -> Path | None:
    try:
        if name.startswith((".", "~")):
            raise HFValidationError(name)
        path = try_to_load_from_cache(name, filename)
    except HFValidationError:
        raise ModelError(
            f"{name} is neither a folder nor a name on the hub. Give a checkpoint's folder, or a "
            "name in the form owner/model."
        ) from None
    return Path(path) if isinstance(path, str) else None


def _open(checkpoint: Checkpoint) -> Family:
    family = family_class(checkpoint)(checkpoint)
    checkpoint.chat_template()
    checkpoint.tokenizer()
    if not checkpoint.weight_files:
        raise ModelError(f"{checkpoint.name} has no tensors in its weight files.")
    check_tensors(checkpoint.name, family.quantization, map(family.rename, checkpoint.weight_files))
    return family


def _download(model: str, patterns: list[str]) -> Path:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        cause = shorten(first_line(error), 100, placeholder="…")
        raise ModelError(
            f"{model} is not a folder, and the hub did not give it "
            f"({cause or type(error).__name__}). Check the name and the network; a gated model "
            "needs HF_TOKEN."
        ) from error
