import asyncio

import msgpack

from embermesh.comms.frames import FrameStream

SECRET = b"s" * 32


def exchange(*pieces):
    """Send raw bytes to a server that echoes frames. Returns the frames that it took, and its reply."""
    taken = []

    async def talk():
        def echo(stream, frame):
            taken.append(frame)
            stream.send(frame)

        loop = asyncio.get_running_loop()
        async with await loop.create_server(
            lambda: FrameStream(SECRET, echo, id, accepted=True), "127.0.0.1"
        ) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0.002)
            writer.write_eof()
            return await asyncio.wait_for(reader.read(), 5)

    return taken, asyncio.run(talk())


def test_frames_arrive_whole_however_the_bytes_are_cut():
    frames = [["add", [1, 2.5, None]], "x" * 40]
    data = b"".join(map(msgpack.packb, frames))
    for size in (1, 7, 1000):
        assert exchange(*((SECRET + data)[at : at + size] for at in range(0, 32 + len(data), size))) == (frames, data)


def test_nothing_is_read_without_the_secret():
    assert exchange(b"S" * 32 + msgpack.packb("hello")) == ([], b"")
