"""Hand a merged trace to Perfetto's UI, through a page on the loopback address."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from tracemerge.export.perfetto.tracks import STARTUP
from tracemerge.model.errors import TracemergeError

# The UI gets a tab of its own and is posted the trace. In a frame it fails wherever third-party storage is blocked,
# and its `?url=` works with one port only.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>{title}</title>
<link rel="icon" href="data:,">
<body style="margin: 20vh 1em; font: 1.1rem sans-serif; text-align: center">
<h1>{title}</h1>
<button data-ui="{ui}" style="font: inherit; padding: 0.6em 1.2em" autofocus>Open in Perfetto</button>
<p role="status"></p>
<script>
  const button = document.querySelector("button"), origin = new URL(button.dataset.ui).origin;
  const say = (words) => document.querySelector("p").textContent = words;
  let ping;
  button.onclick = () => {{
    const ui = window.open(button.dataset.ui);
    if (!ui) return;  // this browser wants a click first
    say(`Waiting for ${{origin}}. If this browser cannot reach it, name another copy of the UI with --ui.`);
    clearInterval(ping);
    ping = setInterval(() => ui.postMessage("PING", "*"), 100);
    onmessage = async (event) => {{
      if (event.source !== ui || event.data !== "PONG") return;
      clearInterval(ping);
      onmessage = null;
      say("Fetching the trace. Keep this tab open.");
      try {{
        const reply = await fetch("trace.pftrace");
        if (!reply.ok) throw new Error(reply.statusText);
        const buffer = await reply.arrayBuffer();
        ui.postMessage({{perfetto: {{buffer, title: document.title}}}}, origin, [buffer]);
        say("The trace is open in another tab.");
      }} catch (error) {{
        ui.close();
        say(`Cannot fetch the trace (${{error.message}}). Run tracemerge view again.`);
      }}
    }};
  }};
  button.onclick();
</script>
"""
_OPENER = """<!doctype html>
<title>tracemerge</title>
<meta http-equiv="refresh" content="0; url={url}">
<a href="{url}">Open the trace</a>
"""


class Viewer(ThreadingHTTPServer):
    """Serves one trace and the page that opens it, under a random path, since login nodes have other users."""

    def __init__(self, merged: Path, ui: str, port: int = 0) -> None:
        self.trace = merged if merged.suffix == ".pftrace" and merged.is_file() else merged / "trace.pftrace"
        try:
            self.trace.open("rb").close()
        except OSError as problem:
            raise TracemergeError(
                f"Cannot read {self.trace}: {problem.strerror}. Name a folder that `tracemerge merge` wrote."
            ) from None
        self.page = _page(ui, merged.resolve().name)
        self.root = f"/{secrets.token_urlsafe(12)}/"
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as problem:
            raise TracemergeError(f"Cannot listen on port {port}: {problem.strerror}. Name another --port.") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}{self.root}"

    @contextmanager
    def opener(self) -> Iterator[str]:
        """Yield the address of a private file that leads to the page. Every user can read a browser's command line."""
        with TemporaryDirectory(prefix="tracemerge-") as folder:  # only its owner may enter it
            (file := Path(folder, "open.html")).write_text(_OPENER.format(url=self.url), encoding="utf-8")
            yield file.as_uri()


def _page(ui: str, title: str) -> bytes:
    try:
        address = urlsplit(ui)
    except ValueError:
        address = urlsplit("")
    if address.scheme not in ("http", "https") or not address.netloc:
        raise TracemergeError(f"--ui takes the address of Perfetto's UI, such as http://localhost:10000, not '{ui}'.")
    route = address.fragment or "!/"
    route += f"{'&' if '?' in route else '?'}{STARTUP}"
    page = _PAGE.format(title=escape(title), ui=escape(address._replace(fragment=route).geturl()))
    return page.encode(errors="replace")


class _Handler(BaseHTTPRequestHandler):
    server: Viewer

    def do_GET(self) -> None:
        with suppress(ConnectionError):  # the tab was closed
            if self.path == self.server.root:
                self._send_headers("text/html; charset=utf-8", len(self.server.page))
                self.wfile.write(self.server.page)
            elif self.path == f"{self.server.root}trace.pftrace" and self.server.trace.is_file():
                with self.server.trace.open("rb") as trace:
                    self._send_headers("application/octet-stream", self.server.trace.stat().st_size)
                    shutil.copyfileobj(trace, self.wfile)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    def _send_headers(self, kind: str, size: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")  # a reload shows a newer merge
        self.send_header("Referrer-Policy", "no-referrer")  # keeps the random path from the UI's host
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass
