"""A TCP relay on loopback that counts the bytes that pass, and can lose some."""

import contextlib
import socket
import threading


def has_data_frame(frames):
    """Whether these HTTP/2 frames hold part of a message, and not just pings and window updates."""
    while len(frames) >= 9 and frames[3] != 0:
        frames = frames[9 + int.from_bytes(frames[:3], "big") :]
    return len(frames) >= 9


class Relay:
    def __init__(self, target, cut_at=()):
        """Once the server has sent each total in `cut_at`, drops that reply and its connection."""
        host, port = target.rsplit(":", 1)
        self.target = (host, int(port))
        self.cut_at = sorted(cut_at)
        self.bytes = {"up": 0, "down": 0}
        self.doomed_request_bytes = None
        self.lock = threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def drop_reply_to_next_request_over(self, size):
        """Delivers that request, and cuts its connection in place of the reply."""
        self.doomed_request_bytes = size

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self.target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = threading.Event()
            up = threading.Thread(
                target=self._pump, args=(client, server, "up", doomed), daemon=True
            )
            up.start()
            self._pump(server, client, "down", doomed)
            up.join()

    def _passes(self, data, direction, doomed):
        with self.lock:
            self.bytes[direction] += len(data)
            if direction == "up" and len(data) > (self.doomed_request_bytes or len(data)):
                self.doomed_request_bytes = None
                doomed.set()
            if direction == "down" and doomed.is_set() and has_data_frame(data):
                return False
            # Only a result is this long; heartbeats and acknowledgements are not.
            is_result = direction == "down" and len(data) > 500
            if is_result and self.cut_at and self.bytes["down"] >= self.cut_at[0]:
                self.cut_at.pop(0)
                return False
            return True

    def _pump(self, source, sink, direction, doomed):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self._passes(data, direction, doomed):
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
