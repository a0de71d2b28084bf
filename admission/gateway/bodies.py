"""How a request's body is held back until it is judged, in each of Envoy's body modes."""

from collections.abc import Iterator, Sequence
from functools import partial

from admission.gateway import envoy
from admission.gateway.intake import next_message
from admission.gateway.service import Context
from admission.internal.v1 import ext_proc_pb2 as pb

# The most that Envoy advises for one piece of a body that is sent back.
PIECE_BYTES = 64 * 1024


class StreamClosed(Exception):
    """The client left before its body had come."""


class Buffered:
    """Envoy holds the request, and sends its body in one message."""

    def __init__(self, context: Context, secret: Sequence[str] = ()) -> None:
        """`secret` names the headers that must not reach the engine."""
        self.context = context
        self.after_headers = partial(envoy.after_headers, secret)

    async def begin(self) -> None:
        await self.context.write(self.after_headers())

    async def read(self, most: float) -> tuple[bytes, int]:
        """The body and its size. One that is over `most` may be left unread."""
        body = (await self._next()).request_body.body
        return body, len(body)

    def release(self, replacement: bytes | None) -> Iterator[pb.ProcessingResponse]:
        """The answers that let the request go on. The first is to carry the stamp."""
        answer = pb.ProcessingResponse(request_body=pb.PhaseResponse())
        if replacement is not None:
            answer.request_body.response.body_mutation.body = replacement
            envoy.set_length(answer.request_body, len(replacement))
        yield answer

    async def relay(self) -> None:
        """Let a body pass unjudged, once its headers have been answered."""

    async def _next(self) -> pb.ProcessingRequest:
        if (wire := await next_message(self.context)) is None:
            raise StreamClosed
        return pb.ProcessingRequest.FromString(wire)


class _InPieces(Buffered):
    """Envoy keeps none of the body, so it is gathered here and sent back."""

    # None while some of it has not been read.
    body: bytes | None = None
    has_trailers = False

    async def read(self, most: float) -> tuple[bytes, int]:
        pieces, size, ended = [], 0, False
        while not ended:
            message = await self._next()
            pieces.append(message.request_body.body)
            if (size := size + len(pieces[-1])) > most:
                return b"", size
            self.has_trailers = message.HasField("request_trailers")
            if not (ended := message.request_body.end_of_stream or self.has_trailers):
                await self._keep_back()
        self.body = b"".join(pieces)
        return self.body, size

    async def _keep_back(self) -> None:
        pass

    def _take(self, replacement: bytes | None) -> bytes:
        body, self.body = self.body, None
        if body is None:
            raise CannotRelease("The request has more bytes than this gateway can hold back.")
        return body if replacement is None else replacement


class CannotRelease(Exception):
    """The request was admitted, but its body can't be given back to Envoy."""


class Streamed(_InPieces):
    """The headers go on at once. Each piece is emptied, and the last becomes the whole body."""

    async def _keep_back(self) -> None:
        answer = pb.ProcessingResponse()
        answer.request_body.response.body_mutation.clear_body = True
        await self.context.write(answer)

    def release(self, replacement: bytes | None) -> Iterator[pb.ProcessingResponse]:
        if self.has_trailers:
            raise CannotRelease("A request with trailers can't be checked in the mode STREAMED.")
        answer = pb.ProcessingResponse()
        answer.request_body.response.body_mutation.body = self._take(replacement)
        yield answer

    async def relay(self) -> None:
        """Envoy can send pieces twice if the stream ends while they wait for their answers."""
        while (message := await self._next()).HasField("request_body"):
            await self.context.write(pb.ProcessingResponse(request_body=pb.PhaseResponse()))
            if message.request_body.end_of_stream:
                return


class FullDuplex(_InPieces):
    """The body comes without waiting for an answer, so even the headers wait for the verdict."""

    async def begin(self) -> None:
        pass

    def release(self, replacement: bytes | None) -> Iterator[pb.ProcessingResponse]:
        body, answer = self._take(replacement), self.after_headers()
        envoy.set_length(answer.request_headers, len(body))
        yield answer
        for start in range(0, max(len(body), 1), PIECE_BYTES):
            last = start + PIECE_BYTES >= len(body) and not self.has_trailers
            yield _piece(body[start : start + PIECE_BYTES], last)
        if self.has_trailers:
            yield pb.ProcessingResponse(request_trailers=pb.HttpTrailers())

    async def relay(self) -> None:
        while (message := await self._next()).HasField("request_body"):
            sent = message.request_body
            await self.context.write(_piece(sent.body, sent.end_of_stream))
            if sent.end_of_stream:
                return
        await self.context.write(pb.ProcessingResponse(request_trailers=pb.HttpTrailers()))


def _piece(body: bytes, last: bool) -> pb.ProcessingResponse:
    answer = pb.ProcessingResponse()
    piece = answer.request_body.response.body_mutation.streamed_response
    piece.CopyFrom(pb.HttpBody(body=body, end_of_stream=last))
    return answer


MODES: dict[int, type[Buffered]] = {
    pb.BODY_MODE_BUFFERED: Buffered,
    pb.BODY_MODE_STREAMED: Streamed,
    pb.BODY_MODE_FULL_DUPLEX_STREAMED: FullDuplex,
}
