import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def view(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that merge wrote.")],
    ui: Annotated[str, Option(metavar="URL", help="Where Perfetto's UI is.")] = "https://ui.perfetto.dev",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, show_default=False, help="Default: a free one.")] = 0,
) -> None:
    """Open a merged trace in Perfetto.

    \b
    Example:
      tracemerge view power.merged
    """
    import threading
    import webbrowser

    from tracemerge.api.view import Viewer
    from tracemerge.export.folder import cleanup_on_signal

    with (
        Viewer(folder, ui, port) as server,
        cleanup_on_signal(),
        server.opener() as opener,
        suppress(KeyboardInterrupt),
    ):
        port = server.server_port
        print(
            f"Open {server.url}\n"
            "If your browser is on another machine, first run this there:\n"
            f"  ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}\n"
            "The trace goes to your browser and no further. Ctrl-C stops serving it.",
            flush=True,
        )
        # With no display, Python would start a text browser in this terminal.
        if sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
            threading.Thread(target=webbrowser.open, args=(opener,), daemon=True).start()  # it can block
        server.serve_forever()
