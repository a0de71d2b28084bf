"""The least that any grpc.aio server does for a call. Run with its address as the argument."""

import asyncio
import json
import sys

import grpc

from admission.v1.admission_pb2 import CheckRequest


async def empty(_wire: bytes, _context: object) -> bytes:
    return b""


async def parse(wire: bytes, _context: object) -> bytes:
    sent = CheckRequest.FromString(wire).openai
    if body := sent.completions or sent.chat:
        json.loads(body)
    return b""


async def serve(address: str) -> None:
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    methods = {each.__name__: grpc.unary_unary_rpc_method_handler(each) for each in (empty, parse)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("floor", methods)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
