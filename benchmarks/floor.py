"""The least that any grpc.aio server does for a call. Run with its address as the argument.

It has the service's own gRPC options, interpreter settings JSON parser and tokenizer.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from pydantic_core import from_json

from admission.server.port import OPTIONS
from admission.server.tuning import tune_interpreter
from admission.v1.admission_pb2 import CheckRequest
from benchmarks.texts import fastest_tokenizer

TOKENIZER = fastest_tokenizer()
THREAD = ThreadPoolExecutor(1)


async def empty(_wire: bytes, _context: object) -> bytes:
    return b""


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


async def serve(address: str) -> None:
    server = grpc.aio.server(options=OPTIONS)
    methods = {
        each.__name__: grpc.unary_unary_rpc_method_handler(each)
        for each in (empty, parse, parse_on_thread, tokenize)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("floor", methods)])
    server.add_insecure_port(address)
    tune_interpreter()
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
