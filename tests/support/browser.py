"""Headless Chromium, from PATH."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_QUIET = [
    f"--disable-{name}"
    for name in ("gpu", "quic", "background-networking", "sync", "component-update")
]


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("this needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


def drop(page, name, data, kind=""):
    """As a file is dragged in from the desktop."""
    transfer = page.evaluate_handle(
        """([name, data, type]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(data)], name, { type }));
            return transfer;
        }""",
        [name, list(data), kind],
    )
    page.dispatch_event("#playground", "drop", {"dataTransfer": transfer})
