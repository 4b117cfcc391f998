"""Find a checkpoint: in a folder, in the hub's cache, or on the hub."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from textwrap import shorten

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from epd.config import Config
from epd.errors import ModelError, first_line
from epd.models.checkpoint import Checkpoint
from epd.models.family import Family
from epd.models.quantization.checks import check_tensors
from epd.models.registry import family_class

_SMALL_FILES = ["*.json", "*.jinja"]


def open_model(model: Config | str) -> Family:
    """The model with all its files present and readable. A cached one needs no network.

    A string stands for a config that has only that `model`.
    """
    config = Config(model=model) if isinstance(model, str) else model
    source = _Source(config.model, config.revision, config.download_dir)
    checkpoint_in = partial(
        Checkpoint,
        config.model,
        overrides=config.hf_overrides,
        other_tokenizer=_other_tokenizer(config),
    )
    if folder := source.folder:
        return _open(checkpoint_in(folder))
    if folder := source.cached(["config.json"]):
        with suppress(ModelError):  # perhaps an interrupted download
            return _open(checkpoint_in(folder))

    # The weights are downloaded last. So a model that epd cannot run costs no gigabytes, and a
    # cache that has the weights is sure to have the other files.
    checkpoint = checkpoint_in(source.download(_SMALL_FILES))
    family_class(checkpoint)(checkpoint)
    replace(source, revision=checkpoint.folder.name).download(checkpoint.weight_filenames())
    return _open(checkpoint)


def pinned(config: Config, checkpoint: Checkpoint) -> Config:
    """A config that opens `checkpoint` in any process, even after its branch has moved on."""
    fixed: dict[str, object] = {"served_model_name": config.served_names}
    fixed["model"], fixed["revision"] = _pin(checkpoint)
    if checkpoint.other_tokenizer:
        fixed["tokenizer"], fixed["tokenizer_revision"] = _pin(checkpoint.other_tokenizer)
    if config.download_dir:
        fixed["download_dir"] = config.download_dir.expanduser().absolute()
    return config.model_copy(update=fixed)


def find_files(name: str, filenames: list[str]) -> Path:
    """The folder `name`, or else a folder with these files of the hub's repository `name`."""
    source = _Source(name)
    return source.folder or source.cached(filenames) or source.download(filenames)


def _pin(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """An absolute folder, or a hub name and its commit, which names the folder in the cache."""
    if _Source(checkpoint.name).folder:
        return str(checkpoint.folder), None
    return checkpoint.name, checkpoint.folder.name


def _other_tokenizer(config: Config) -> Checkpoint | None:
    if config.tokenizer in (None, config.model) and not config.tokenizer_revision:
        return None
    name = config.tokenizer or config.model
    source = _Source(name, config.tokenizer_revision, config.download_dir)
    folder = source.folder or source.cached(["tokenizer.json", "tokenizer_config.json"])
    return Checkpoint(name, folder or source.download(_SMALL_FILES))


def _open(checkpoint: Checkpoint) -> Family:
    family = family_class(checkpoint)(checkpoint)
    checkpoint.chat_template()
    _ = checkpoint.shared_tokenizer
    if not checkpoint.weight_files:
        raise ModelError(f"{checkpoint.name} has no tensors in its weight files.")
    check_tensors(checkpoint.name, family.quantization, map(family.rename, checkpoint.weight_files))
    return family


@dataclass(frozen=True, slots=True)
class _Source:
    name: str  # of a folder, or of a repository on the hub
    revision: str | None = None
    cache: Path | None = None

    @property
    def folder(self) -> Path | None:
        folder = Path(self.name).expanduser()
        return folder.resolve() if folder.is_dir() else None

    def cached(self, filenames: list[str]) -> Path | None:
        """The revision's folder in the cache, if it has all these files."""
        cache = self.cache and self.cache.expanduser().resolve()
        try:
            if self.name.startswith((".", "~")):
                raise HFValidationError(self.name)
            paths = [try_to_load_from_cache(self.name, f, cache, self.revision) for f in filenames]
        except HFValidationError:
            raise ModelError(
                f"{self.name} is neither a folder nor a name on the hub. Give a checkpoint's "
                "folder, or a name in the form owner/model."
            ) from None
        return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None

    def download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download  # slow to import, and seldom needed

        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.cache,
                allow_patterns=patterns,
                ignore_patterns="*/*",
            )
        except Exception as error:  # the hub's errors and its HTTP client's share no other base
            cause = shorten(first_line(error), 100, placeholder="…")
            what = f"its revision {self.revision}" if self.revision else "it"
            raise ModelError(
                f"{self.name} is not a folder, and the hub did not give {what} "
                f"({cause or type(error).__name__}). Check the name and the network; a gated model "
                "needs HF_TOKEN."
            ) from error
        return Path(folder)
