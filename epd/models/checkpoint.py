"""A model's files, in a folder."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from epd.errors import ModelError
from epd.models.overrides import overridden
from epd.models.tensor_file import tensor_readers, tensor_shapes

if TYPE_CHECKING:
    from torch import Tensor

_INDEX = "model.safetensors.index.json"


class Settings(dict[str, Any]):
    """One JSON object of a checkpoint. A missing key is an error that names the file."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        super().__init__(values)
        self.source = source

    def __missing__(self, key: str) -> Any:
        raise ModelError(f"{self.source} has no {key!r}.")

    def section(self, key: str) -> "Settings":
        if not isinstance(self[key], dict):
            raise ModelError(f"{self.source}: {key} does not hold a JSON object.")
        return Settings(self[key], f"{self.source}: {key}")

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Configs leave out what equals transformers' default, or write it as null."""
        given = {key: value for key, value in self.items() if value is not None}
        return Settings(defaults | given, self.source)

    def allow_only(self, key: str, *supported: Any) -> None:
        """Refuse a feature that epd lacks, rather than ignore it and answer wrongly."""
        if (value := self.get(key)) is not None and value not in supported:
            raise ModelError(f"{self.source} sets {key} to {value!r}, which epd does not support.")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of config.json
    other_tokenizer: "Checkpoint | None" = None  # whose tokenizer replaces this folder's

    def settings(self, filename: str, optional: bool = False) -> Settings:
        source = f"{self.name}: {filename}"
        if optional and not (self.folder / filename).is_file():
            return Settings({}, source)
        try:
            values = json.loads(self._file(filename).read_bytes())
        except ValueError as error:
            raise ModelError(f"{source} is not valid JSON ({error}).") from error
        if not isinstance(values, dict):
            raise ModelError(f"{source} does not hold a JSON object.")
        if filename == "config.json" and self.overrides:
            return Settings(overridden(values, self.overrides), f"{source} with hf_overrides")
        return Settings(values, source)

    def image_processor(self) -> Settings:
        return self._processor("image_processor", "preprocessor_config.json")

    def video_processor(self) -> Settings:
        own = self._processor("video_processor", "video_preprocessor_config.json", optional=True)
        return own or self.image_processor()

    @cached_property
    def shared_tokenizer(self) -> Tokenizer:
        """Parsed once, since a large vocabulary takes half a second. It must not be changed."""
        return self.tokenizer()

    def forget_tokenizer(self) -> None:
        """Free the memory of `shared_tokenizer`, until it is next used."""
        vars(self).pop("shared_tokenizer", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shared_tokenizer"}

    def tokenizer(self) -> Tokenizer:
        """A new one, which the caller may change."""
        if self.other_tokenizer:
            return self.other_tokenizer.tokenizer()
        path = self._file("tokenizer.json")
        try:
            tokenizer: Tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"{self.name}: tokenizer.json cannot be read ({error}).") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def chat_template(self) -> str:
        if self.other_tokenizer:
            with suppress(ModelError):  # a tokenizer need not bring a template
                return self.other_tokenizer.chat_template()
        if (jinja := self.folder / "chat_template.jinja").is_file():
            return jinja.read_text(encoding="utf-8")
        for filename in ("chat_template.json", "tokenizer_config.json"):
            template = self.settings(filename, optional=True).get("chat_template")
            if isinstance(template, str):
                return template
        raise ModelError(
            f"{self.name} has no chat template in chat_template.jinja, chat_template.json or "
            "tokenizer_config.json."
        )

    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which chat templates use."""
        settings = (self.other_tokenizer or self).settings("tokenizer_config.json", optional=True)
        named = {key: value for key, value in settings.items() if key.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def eos_token_ids(self) -> frozenset[int]:
        return self._eos_token_ids

    def weight_filenames(self) -> list[str]:
        if (self.folder / _INDEX).is_file():
            return sorted(set(self.settings(_INDEX)["weight_map"].values()))
        # AutoGPTQ names its file after the settings, as in gptq_model-4bit-128g.safetensors.
        stem = self.settings("quantize_config.json", optional=True).get("model_file_base_name")
        if stem and not (self.folder / "model.safetensors").is_file():
            return [f"{Path(str(stem)).name}.safetensors"]
        return ["model.safetensors"]

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        """The file that holds each tensor. Reading the headers also finds a file cut short."""
        files: dict[str, Path] = {}
        for filename in self.weight_filenames():
            path = self._file(filename)
            try:
                with safe_open(path, framework="numpy") as tensors:
                    files |= dict.fromkeys(tensors.keys(), path)
            except SafetensorError as error:
                raise ModelError(
                    f"{self.name}: {filename} is damaged or incomplete ({error}). Fetch it again."
                ) from error
        return files

    def readers(self) -> dict[str, Callable[[], "Tensor"]]:
        """For each tensor's name, a function that maps the tensor from its file."""
        paths = dict.fromkeys(self.weight_files.values())
        return {name: read for path in paths for name, read in tensor_readers(path).items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        paths = dict.fromkeys(self.weight_files.values())
        return {name: shape for path in paths for name, shape in tensor_shapes(path).items()}

    @cached_property
    def identity(self) -> str:
        """The same wherever the model lies. Weights are sampled: hashing them all takes seconds."""
        digest = blake3(self._file("config.json").read_bytes())
        if self.overrides:
            digest.update(json.dumps(self.overrides, sort_keys=True, default=str).encode())
        for path in map(self._file, self.weight_filenames()):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 4096)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest(16)

    @cached_property
    def _eos_token_ids(self) -> frozenset[int]:
        """The configs' end tokens and the tokenizer's. A config may omit the end of a turn."""
        config = self.settings("config.json")
        generation = self.settings("generation_config.json", optional=True)
        sources = generation, config, config.get("text_config") or {}
        named = [each["eos_token_id"] for each in sources if each.get("eos_token_id") is not None]
        ids = set(named[0] if named and isinstance(named[0], list) else named[:1])
        token = self.special_tokens().get("eos_token")
        if token and (own := self.shared_tokenizer.token_to_id(token)) is not None:
            ids.add(own)
        if not ids:
            raise ModelError(f"{self.name}: generation_config.json names no eos_token_id.")
        return frozenset(ids)

    def _processor(self, section: str, filename: str, optional: bool = False) -> Settings:
        processor = self.settings("processor_config.json", optional=True)
        if section in processor:  # where transformers 5 saves it
            return processor.section(section)
        return self.settings(filename, optional)

    def _file(self, filename: str) -> Path:
        if not (path := self.folder / filename).is_file():
            raise ModelError(f"{self.name} has no {filename}.")
        return path
