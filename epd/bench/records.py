"""Checked data, and the versioned JSON files that hold it."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from epd.errors import ConfigError


class Record(BaseModel):
    """Unknown keys are ignored, so a field with a default can be added without a new version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Each field has its flag's name. None stands for a flag that was not given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            key, cause = _fault(error)
            flag = f"--{key.partition('.')[0].replace('_', '-')}: " if key else ""
            raise ConfigError(f"{flag}{cause}.") from None


class Document(Record):
    """A file's whole content. A change of meaning raises `VERSION`, and `read` converts the old."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def write(self, path: Path) -> None:
        head = {"format": self.FORMAT, "version": self.VERSION}
        write_text(path, json.dumps(head | self.model_dump(mode="json"), indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("format") != cls.FORMAT:
            raise ConfigError(f"{path} is not an {cls.FORMAT} file.")
        if (version := content.get("version")) != cls.VERSION:
            raise ConfigError(f"{path} has version {version}; this epd reads {cls.VERSION}.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise ConfigError(f"{path}: {': '.join(filter(None, _fault(error)))}.") from None


def check_writable(*paths: Path | None) -> None:
    """Fail now, and not after minutes of measuring. An existing file is not changed."""
    for path in filter(None, paths):
        try:
            existed = path.exists()
            path.open("a").close()
            if not existed:
                path.unlink()
        except OSError as error:
            raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


def _fault(error: ValidationError) -> tuple[str, str]:
    fault = error.errors()[0]
    return ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
