"""Headless Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]


@contextmanager
def chromium():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "install Chromium, or set CHROMIUM to the path of Chrome"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=OFFLINE) as browser:
        yield browser


def drop(page, *paths):
    """Drags files or folders onto the page, as from a file manager."""
    session, data = page.context.new_cdp_session(page), {"items": [], "files": list(map(str, paths))}
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": 150, "y": 250, "data": data | {"dragOperationsMask": 1}}
        session.send("Input.dispatchDragEvent", event)
