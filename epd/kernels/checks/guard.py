"""Try each fast kernel as a model first calls it, and put the reference in place of a bad one."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epd.errors import WorkerLost, first_line
from epd.kernels.checks.inputs import (
    BYTE_TOLERANCE,
    FP8,
    NIBBLE_TOLERANCE,
    TOLERANCE,
    Inputs,
    error_of,
)
from epd.kernels.checks.signatures import mentions, signature_of
from epd.kernels.checks.trials import trial_of
from epd.kernels.device import finish
from epd.kernels.reference import Kernels
from epd.protocol.findings import Finding

_NO_KERNELS = {"pool"}  # it only allocates
# The reference of any other kernel reads a step's lengths or routing on the host.
_SAFE_IN_GRAPHS = {
    "rms_norm", "add_rms_norm", "linear", "quantized_linear", "gated_linear", "tied",
    "vision_attention", "draw",
}  # fmt: skip
_SUBJECTS = {
    "compile": "step program",
    "tied": "tied embeddings",
}  # clearer than the methods' names

_passed: set[Hashable] = set()  # a process need not repeat a trial


class _Stopped(Exception):
    """Ends the body of `stopping_at`."""


def fast_kernels(kind: type[Kernels]) -> list[str]:
    """The methods that `kind` has in place of the reference's."""
    methods = (name for name, _ in inspect.getmembers(Kernels, inspect.isfunction))
    public = (name for name in methods if name[0] != "_" and name not in _NO_KERNELS)
    return [name for name in public if getattr(kind, name) is not getattr(Kernels, name)]


class KernelGuard:
    def __init__(self, kernels: Kernels) -> None:
        self.findings: dict[str, Finding] = {}  # by the kernel's name
        self.replaced: set[str] = set()
        self.kernels = kernels
        self._methods = {name: getattr(kernels, name) for name in fast_kernels(type(kernels))}
        self._watched: set[str] = set()
        self._tried: set[Hashable] = set()
        self._last: str | None = None  # the kernel of `stopping_at`

    def watches(self, name: str) -> bool:
        return name in self._watched - self.replaced

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, a call of a new shape or format is tried first. Later calls cost nothing."""
        self._watched = self._methods.keys() - self.replaced
        for name in self._watched:
            setattr(self.kernels, name, partial(self._call, name))
        try:
            yield
        finally:
            for name in self._methods.keys() - self.replaced:
                delattr(self.kernels, name)
            self._watched = set()

    @contextmanager
    def stopping_at(self, name: str) -> Iterator[None]:
        """The body ends at its first call of this watched kernel, which is tried and not run."""
        self._last = name
        with suppress(_Stopped):
            yield
        self._last = None

    def replace(self, name: str) -> None:
        """Use the reference from now on. Weights that are packed already keep the fast kernel."""
        self._methods[name] = inspect.getattr_static(Kernels, name).__get__(self.kernels)
        setattr(self.kernels, name, self._methods[name])
        self.kernels.replayable &= name in _SAFE_IN_GRAPHS
        self.replaced.add(name)

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        if self.watches(name):
            self._watched.remove(name)  # the trial calls the kernel too
            self._check(name, arguments, named)
            self._watched.add(name)
            if name == self._last:
                raise _Stopped
        return self._methods[name](*arguments, **named)

    def _check(self, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        kernels, signature = self.kernels, signature_of((arguments, list(named.items())))
        key = getattr(type(kernels), name), kernels.name, kernels.device, kernels.dtype, signature
        subject = f"{kernels.name} {_SUBJECTS.get(name, name)}"
        self.findings.setdefault(name, Finding(subject))
        if key in _passed or key in self._tried:
            return
        self._tried.add(key)

        def run(on: Kernels) -> list[Tensor]:
            return trial_of(name)(on, Inputs(kernels.device, kernels.dtype), *arguments, **named)

        is_rough = kernels.int8 or (kernels.device.type == "cuda" and mentions(signature, FP8))
        tolerance = BYTE_TOLERANCE if is_rough else TOLERANCE[kernels.dtype]
        try:
            problem = self._compare(
                run, NIBBLE_TOLERANCE if name == "four_bit_linear" else tolerance
            )
        except Exception as error:  # the trial's own fault, or no memory for it
            _survive(kernels.device, subject)
            problem = f"could not be checked ({_cause(error)})"
            self.findings[name] = Finding(subject, problem, "it runs unchecked")
            return
        finally:
            # Or the next weights would be cut from the trial's blocks, and keep all of them.
            torch.cuda.empty_cache()
        if problem is None:
            _passed.add(key)
            return
        loses_graphs = type(kernels).replayable and name not in _SAFE_IN_GRAPHS
        consequence = "the torch reference replaces it" + ", without CUDA graphs" * loses_graphs
        self.findings[name] = Finding(subject, problem, consequence)
        self.replace(name)

    def _compare(self, run: Callable[[Kernels], list[Tensor]], tolerance: float) -> str | None:
        """What is wrong with the fast kernel, if anything."""
        device = self.kernels.device
        expected = run(Kernels(device, torch.float32))
        try:
            error = error_of(run(self.kernels), expected)
        except (torch.OutOfMemoryError, WorkerLost):
            raise
        except Exception as failure:  # Triton's errors share no base with torch's
            finish(device)
            return f"failed to compile or run ({_cause(failure)})"
        if error <= tolerance:
            return None
        return f"differs from the reference by {error:.2g}, where {tolerance:g} is allowed"


def _survive(device: torch.device, subject: str) -> None:
    """After a fault such as an illegal address, a process cannot use its GPU again."""
    try:
        finish(device)
    except RuntimeError as fault:
        raise WorkerLost(f"The GPU failed in the check of {subject}: {first_line(fault)}") from None


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each caller, and starts its text with the kernel's source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(getattr(error, 'error_message', None) or error)}"
