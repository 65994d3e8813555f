"""A mock of the daemon that Kineto asks for on-demand traces, on a socket of the test's own."""

import socket
import struct
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

_HEADER = struct.Struct("N32s")  # The size of the payload, and the type of the message.


class KinetoDaemon:
    """A process finds it through `environment`, which must be set before torch is imported."""

    def __init__(self, folder):
        self._folder = folder
        self._config = b""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._sockets = tempfile.TemporaryDirectory()  # A socket's path has to be short.
        self._socket.bind(str(Path(self._sockets.name, "dynolog")))
        (folder / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
        self.environment = {
            "KINETO_USE_DAEMON": "1",
            "KINETO_IPC_SOCKET_DIR": self._sockets.name,
            "KINETO_CONFIG": str(folder / "kineto.conf"),
        }

    def __enter__(self):
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._socket.close()
        self._sockets.cleanup()

    def request_trace(self):
        """Have the process trace half a second, the next time that it asks."""
        settings = {
            "ACTIVITIES_LOG_FILE": self._folder / "trace.json",
            "ACTIVITIES_WARMUP_PERIOD_SECS": 2,
            "ACTIVITIES_DURATION_MSECS": 500,
        }
        self._config = "\n".join(f"{key}={value}" for key, value in settings.items()).encode()

    def traces(self):
        """The files that Kineto has finished."""
        return list(self._folder.glob("trace*.json"))

    def _serve(self):
        with suppress(OSError):
            while True:
                message, sender = self._socket.recvfrom(4096)
                kind = _HEADER.unpack_from(message)[1].partition(b"\0")[0]
                if kind == b"ctxt":
                    reply = struct.pack("i", 1)
                else:
                    reply, self._config = self._config, b""
                self._socket.sendto(_HEADER.pack(len(reply), kind) + reply, sender)
