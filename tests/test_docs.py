"""The tour of the code names only files and functions that exist."""

import re
from functools import reduce
from importlib import import_module

from tests.support.process import ROOT


def test_architecture_names_what_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    assert len(paths) > 15
    assert [path for path in paths if not (ROOT / "epd" / path).is_file()] == []
    for path, name in re.findall(r"`([\w/]+)\.py`: `([\w.]+)`", text):
        if "." in name:
            reduce(getattr, name.split("."), import_module("epd." + path.replace("/", ".")))
        else:
            assert f"def {name}(" in (ROOT / "epd" / f"{path}.py").read_text()
