"""A line for each finding, printed as it is made."""

import gc
import time
import traceback
from contextlib import contextmanager

import torch


class Report:
    def __init__(self, judges_speed):
        self.failures = []
        self._judges_speed = judges_speed
        self._start = time.monotonic()

    @property
    def elapsed(self):
        return time.monotonic() - self._start

    def note(self, name, text, verdict=""):
        print(f"{self.elapsed:4.0f} s  {verdict:4}  {name}: {text}")

    def check(self, name, holds, text=None):
        self.note(name, text or ("yes" if holds else "no"), "ok" if holds else "FAIL")
        if not holds:
            self.failures.append(name)

    def target(self, name, value, least, form):
        text = f"{value:{form}}, and the target is {least:{form}}"
        if self._judges_speed:
            self.check(name, value >= least, text)
        else:
            self.note(name, text)

    @contextmanager
    def part(self, name):
        """A part that breaks is a failure, and the next ones still run, on a cleared device."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(name, False, f"{error!r:.200}")
        gc.collect()
        torch.cuda.empty_cache()
