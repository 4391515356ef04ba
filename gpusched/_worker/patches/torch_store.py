"""PyTorch's store listens on every interface, even if its ranks are to meet on loopback."""

import os
import socket
from contextlib import suppress
from typing import Any

ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo")
_STORE_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)


def listen_on_loopback(distributed: Any) -> None:
    store: Any = getattr(distributed, "TCPStore", None)
    original = store.__init__
    if "master_listen_fd" not in (original.__doc__ or ""):  # before PyTorch 2.1, or done already
        return

    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_STORE_PARAMETERS, args, strict=False), **kwargs)
        if given.get("host_name") in ("127.0.0.1", "localhost"):  # so every rank is on this machine
            for name, interface in ON_LOOPBACK.items():
                os.environ.setdefault(name, interface)
            if given.get("is_master") and given.get("master_listen_fd") is None:
                # If the port is taken, PyTorch shares its own server there, or says so.
                with suppress(OSError):
                    listener = socket.create_server(("127.0.0.1", given["port"]))
                    given["port"] = listener.getsockname()[1]
                    given["master_listen_fd"] = listener.detach()
        original(self, **given)

    store.__init__ = __init__
