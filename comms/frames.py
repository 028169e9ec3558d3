"""Authenticated streams of msgpack frames. Nothing that arrives on one is ever unpickled."""

import asyncio
import hmac
from collections.abc import Callable
from typing import Any, cast

import msgpack

MAX_FRAME_BYTES = 256 << 20
HANDSHAKE_TIMEOUT_S = 10.0


class FrameStream(asyncio.Protocol):
    """One end of a connection. The side that connects sends the shared secret, raw, before its first frame."""

    def __init__(
        self,
        secret: bytes,
        on_frame: Callable[["FrameStream", Any], None],
        on_close: Callable[["FrameStream"], None],
        *,
        accepted: bool,
    ) -> None:
        self._secret = secret
        self._on_frame = on_frame
        self._on_close = on_close
        self._offered = b"" if accepted else None  # None once the peer is trusted
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_FRAME_BYTES)
        self._packer = msgpack.Packer()

    def send(self, frame: Any) -> None:
        """Queue a frame without blocking. On a closed stream it is dropped."""
        if not self._transport.is_closing():
            self._transport.write(self._packer.pack(frame))

    def close(self) -> None:
        """Hang up, even on a peer that has stopped reading. `on_close` follows."""
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._offered is None:
            self._transport.write(self._secret)
        else:
            asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT_S, self._drop_if_untrusted)

    def data_received(self, data: bytes) -> None:
        if self._offered is not None:
            self._offered += data
            size = len(self._secret)
            if len(self._offered) < size:
                return
            if not hmac.compare_digest(self._offered[:size], self._secret):
                self._transport.abort()
                return
            data, self._offered = self._offered[size:], None
        self._unpacker.feed(data)
        for frame in self._unpacker:
            self._on_frame(self, frame)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self)

    def _drop_if_untrusted(self) -> None:
        if self._offered is not None:
            self._transport.abort()
