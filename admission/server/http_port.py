"""The port of `--http-listen`."""

import socket

from aiohttp import web

from admission.server.settings import Settings
from admission.server.tls import server_context

# Longer than a gateway or an SDK keeps an idle connection, so that it is they who close it.
KEEPALIVE_SECONDS = 3630
BACKLOG = 4096
FLUSH_SECONDS = 0.5


async def serve(app: web.Application, listener: socket.socket, settings: Settings) -> web.AppRunner:
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        keepalive_timeout=KEEPALIVE_SECONDS,
        shutdown_timeout=FLUSH_SECONDS,
    )
    await runner.setup()
    await web.SockSite(
        runner, listener, ssl_context=server_context(settings), backlog=BACKLOG
    ).start()
    return runner
