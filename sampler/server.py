"""The sampler's socket: admission's one stream, and a health check for probes."""

import queue
import socket as sockets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from admission.internal.v1 import sampler_pb2_grpc
from admission.internal.v1.sampler_pb2 import Hello, Progress, RunRequest, RunResponse
from admission.process.errors import SetupError
from sampler.threads import Threads

if TYPE_CHECKING:
    from sampler.engine import Engine

IDLE_SECONDS = 1.0
# A probe fails once the engine loop has not turned for this long.
HUNG_SECONDS = 60.0
# The previous stream may take a moment to be seen as broken.
HANDOVER_SECONDS = 2.0
MAX_SOCKET_PATH = 107


class _Session:
    """One stream. None in a queue says that it has ended."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[RunRequest | None] = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[RunResponse | None] = queue.SimpleQueue()

    def receive(self, requests: Iterator[RunRequest]) -> None:
        with suppress(grpc.RpcError):
            for request in requests:
                self.inbox.put(request)
        self.inbox.put(None)
        self.outbox.put(None)

    def commands(self, wait: bool) -> Iterator[RunRequest | None]:
        with suppress(queue.Empty):
            yield self.inbox.get(block=wait, timeout=IDLE_SECONDS)
            while True:
                yield self.inbox.get_nowait()


class Server(sampler_pb2_grpc.SamplerServiceServicer):
    """gRPC's threads only move messages. The engine runs on the thread that calls `run`."""

    def __init__(self, socket: Path) -> None:
        self._sessions: queue.SimpleQueue[_Session] = queue.SimpleQueue()
        self._only_stream = threading.Lock()
        self._last_turn: float | None = None
        self._jobs_received = 0
        _claim(socket)
        self._server = grpc.server(
            ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)]
        )
        sampler_pb2_grpc.add_SamplerServiceServicer_to_server(self, self._server)
        check: grpc.RpcMethodHandler[bytes, Any] = grpc.unary_unary_rpc_method_handler(
            self._check_health, None, health_pb2.HealthCheckResponse.SerializeToString
        )
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check})
        self._server.add_generic_rpc_handlers([health])
        self._server.add_insecure_port(f"unix:{socket}")
        socket.chmod(0o600)
        self._server.start()

    def Run(
        self, requests: Iterator[RunRequest], context: grpc.ServicerContext
    ) -> Iterator[RunResponse]:
        if not self._only_stream.acquire(timeout=HANDOVER_SECONDS):
            context.abort(grpc.StatusCode.ABORTED, "another admission process is using it")
        try:
            session = _Session()
            threading.Thread(target=session.receive, args=[requests], daemon=True).start()
            self._sessions.put(session)
            while (response := session.outbox.get()) is not None:
                yield response
        finally:
            self._only_stream.release()

    def run(self, engine: "Engine", hello: Hello, threads: Threads) -> NoReturn:
        while True:
            self._last_turn = time.monotonic()
            with suppress(queue.Empty):
                self._serve(self._sessions.get(timeout=IDLE_SECONDS), engine, hello, threads)
                engine.clear()

    def _serve(self, session: _Session, engine: "Engine", hello: Hello, threads: Threads) -> None:
        session.outbox.put(self._response(engine, [], hello))
        while True:
            self._last_turn = time.monotonic()
            for command in session.commands(wait=(rested := engine.idle)):
                if command is None:
                    return
                if command.HasField("job"):
                    self._jobs_received += 1
                    engine.add(command.job)
                else:
                    engine.cancel(command.cancel_job_id)
            if rested:
                threads.reset()
            threads.fit()
            progress = engine.step()
            if progress or session.outbox.empty():
                session.outbox.put(self._response(engine, progress))

    def _response(
        self, engine: "Engine", progress: list[Progress], hello: Hello | None = None
    ) -> RunResponse:
        return RunResponse(
            hello=hello,
            progress=progress,
            jobs_received=self._jobs_received,
            cache_tokens_held=engine.cache_tokens_held,
        )

    def _check_health(self, _request: bytes, _context: object) -> health_pb2.HealthCheckResponse:
        hung = self._last_turn is not None and time.monotonic() - self._last_turn > HUNG_SECONDS
        return health_pb2.HealthCheckResponse(status="NOT_SERVING" if hung else "SERVING")


def is_healthy(socket: Path) -> bool:
    with grpc.insecure_channel(f"unix:{socket}") as channel, suppress(grpc.RpcError):
        stub: Any = health_pb2_grpc.HealthStub(channel)
        answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=3)
        return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
    return False


def _claim(path: Path) -> None:
    """gRPC replaces whatever socket is there, even one that another sampler is serving."""
    if len(bytes(path)) > MAX_SOCKET_PATH:
        raise SetupError(f"the socket's path is over {MAX_SOCKET_PATH} bytes: {path}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with sockets.socket(sockets.AF_UNIX) as trial:
            if trial.connect_ex(str(path)) == 0:
                raise SetupError(f"another process is serving on {path}")
        if path.is_socket():
            path.unlink()
        with sockets.socket(sockets.AF_UNIX) as trial:
            trial.bind(str(path))
    except OSError as error:
        raise SetupError(f"cannot create the socket {path}: {error.strerror}") from error
