"""The least that any grpc.aio server does for a call. Run with its address as the argument.

It has the service's own gRPC options, interpreter settings, JSON parser and tokenizer.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from pydantic_core import from_json

from admission.gateway import ext_proc
from admission.internal.v1.ext_proc_pb2 import ProcessingRequest, ProcessingResponse
from admission.server.port import OPTIONS
from admission.server.tuning import tune_interpreter
from admission.v1.admission_pb2 import CheckRequest
from benchmarks.texts import fastest_tokenizer

TOKENIZER = fastest_tokenizer()
THREAD = ThreadPoolExecutor(1)
# With the stamp, without which our Envoy configuration lets nothing pass.
STAMPED = {"admission": {"judged": True}}
CONTINUE = {
    "request_headers": ProcessingResponse(request_headers={}).SerializeToString(),
    "request_body": ProcessingResponse(
        request_body={}, dynamic_metadata=STAMPED
    ).SerializeToString(),
}


async def empty(_wire: bytes, _context: object) -> bytes:
    return b""


async def serving(_wire: bytes, _context: object) -> bytes:
    return HealthCheckResponse(status="SERVING").SerializeToString()


def _parse(wire: bytes) -> bytes:
    sent = CheckRequest.FromString(wire).openai
    if body := sent.completions or sent.chat:
        from_json(body, cache_strings="keys")
    return b""


async def parse(wire: bytes, _context: object) -> bytes:
    return _parse(wire)


async def parse_on_thread(wire: bytes, _context: object) -> bytes:
    """As the service parses a large message. A thread's own heap can make that the cheaper way."""
    return await asyncio.get_running_loop().run_in_executor(THREAD, _parse, wire)


async def tokenize(wire: bytes, _context: object) -> bytes:
    TOKENIZER.encode(CheckRequest.FromString(wire).request.prompts[0].text)
    return b""


async def carry_on(_: object, context: Any) -> None:
    """An ext_proc server that only says "continue", until Envoy closes the stream."""
    while isinstance(wire := await context.read(), bytes):
        sent = ProcessingRequest.FromString(wire)
        phase = "request_headers" if sent.HasField("request_headers") else "request_body"
        await context.write(CONTINUE[phase])


async def serve(address: str) -> None:
    server = grpc.aio.server(options=OPTIONS)
    methods = {
        each.__name__: grpc.unary_unary_rpc_method_handler(each)
        for each in (empty, parse, parse_on_thread, tokenize)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("floor", methods)])
    for service, method, handler in (
        (ext_proc.SERVICE, "Process", grpc.stream_stream_rpc_method_handler(carry_on)),
        ("grpc.health.v1.Health", "Check", grpc.unary_unary_rpc_method_handler(serving)),
    ):
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {method: handler})]
        )
    server.add_insecure_port(address)
    tune_interpreter()
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
