"""A slow link on loopback, with a delay, a queue, cuts and black holes."""

import asyncio
import contextlib
import socket
import threading

BLOCK_BYTES = 8192


def narrow_socket():
    """Loopback's own segments and windows would hold megabytes that no real link does."""
    narrow = socket.socket()
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1448)
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * BLOCK_BYTES)
    narrow.setblocking(False)
    return narrow


class Connection:
    def __init__(self):
        self.task = asyncio.current_task()
        self.swallowed = set()
        self.delivered = 0


class Link:
    """All connections share `mbit` each way, behind a queue that holds `queue_seconds`.

    `sent` counts the bytes that took up the link, and `delivered` those that also arrived.
    """

    def __init__(
        self, target, mbit=10_000, round_trip=0.0, queue_seconds=0.05, cut_after_bytes=None
    ):
        host, port = getattr(target, "address", target).rsplit(":", 1)
        self.target = (host, int(port))
        self.mbit, self.round_trip, self.queue_seconds = mbit, round_trip, queue_seconds
        self.cut_after_bytes = cut_after_bytes
        self.sent, self.delivered = {"up": 0, "down": 0}, {"up": 0, "down": 0}
        self.down = False  # Whether new connections are black holes too.
        self._free_at = {"up": 0.0, "down": 0.0}
        self._connections = set()
        self._listener = narrow_socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(128)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._accept(started),))
        self._thread.start()
        started.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._main.cancel)
        self._thread.join()

    def cut(self):
        """Ends the open connections, and loses what was on its way."""
        for connection in list(self._connections):
            self._loop.call_soon_threadsafe(connection.task.cancel)

    def swallow(self, *directions):
        """The open connections stay open, and deliver nothing more."""
        for connection in list(self._connections):
            connection.swallowed = set(directions or ("up", "down"))

    async def _accept(self, started):
        self._loop, self._main = asyncio.get_running_loop(), asyncio.current_task()
        started.set()
        tasks = set()
        with self._listener, contextlib.suppress(asyncio.CancelledError):
            while True:
                near, _ = await self._loop.sock_accept(self._listener)
                tasks.add(task := asyncio.create_task(self._serve(near)))
                task.add_done_callback(tasks.discard)

    async def _serve(self, near):
        self._connections.add(connection := Connection())
        if self.down:
            connection.swallowed = {"up", "down"}
        tasks = []
        with near, narrow_socket() as far, contextlib.suppress(OSError):
            try:
                await asyncio.sleep(self.round_trip)  # TCP's handshake.
                await self._loop.sock_connect(far, self.target)
                for source, sink, way in ((near, far, "up"), (far, near, "down")):
                    flying = asyncio.Queue()
                    tasks.append(asyncio.create_task(self._take(source, flying, way)))
                    tasks.append(asyncio.create_task(self._give(sink, flying, way, connection)))
                await asyncio.wait(tasks[1::2], return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._connections.discard(connection)
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _take(self, source, flying, way):
        with contextlib.suppress(OSError):
            while block := await self._loop.sock_recv(source, BLOCK_BYTES):
                now = self._loop.time()
                leaves = max(now, self._free_at[way]) + 8 * len(block) / (self.mbit * 1e6)
                self._free_at[way] = leaves
                self.sent[way] += len(block)
                flying.put_nowait((leaves + self.round_trip / 2, block))
                await asyncio.sleep(leaves - self.queue_seconds - now)
        flying.put_nowait((0, b""))

    async def _give(self, sink, flying, way, connection):
        while True:
            due, block = await flying.get()
            await asyncio.sleep(due - self._loop.time())
            if way in connection.swallowed:
                continue
            connection.delivered += len(block)
            if not block or connection.delivered > (self.cut_after_bytes or connection.delivered):
                return
            await self._loop.sock_sendall(sink, block)
            self.delivered[way] += len(block)
