"""What `scripts/gpu-check` runs. Importing it makes the stages importable on a bare machine.

The stages import three packages that torch and transformers do not bring. They only validate input,
hash cache keys and size host memory, so one that is missing gets a stand-in while epd is imported.
"""

import hashlib
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401 - imported first, or torch would take the stand-ins for real

ROOT = Path(__file__).parents[2]


class _Inert:
    """A type that takes any arguments, and a decorator that does nothing."""

    def __init__(self, *_, **__):
        pass

    def __call__(self, function):
        return function


class _Model:
    def __init__(self, **values):
        vars(self).update(values)

    def __iter__(self):
        return ((name, getattr(self, name)) for name in type(self).__annotations__)


class _Hash:
    def __init__(self, data=b""):
        self._hash = hashlib.blake2b(data)

    def update(self, data):
        self._hash.update(data)
        return self

    def digest(self, length):
        return self._hash.digest()[:length]

    def hexdigest(self, length):
        return self.digest(length).hex()


class _StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return {"BaseModel": _Model, "ByteSize": int, "blake3": _Hash}.get(name, _Inert)


STOOD_IN = [name for name in ("blake3", "psutil", "pydantic") if not find_spec(name)]

_before = {name: sys.modules[name] for name in STOOD_IN if name in sys.modules}
sys.modules.update({name: _StandIn(name) for name in STOOD_IN})
for _name in ("epd.worker.assembly", "epd.models.registry"):
    import_module(_name)
for _name in STOOD_IN:
    del sys.modules[_name]
sys.modules.update(_before)

# Some wheels install a package named `tests`, which would hide the repository's folder.
sys.modules.setdefault("tests", ModuleType("tests")).__path__ = [str(ROOT / "tests")]
