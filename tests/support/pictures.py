"""Images for chats, and a server for those that come by URL."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from random import Random

from PIL import Image


def picture(seed, size=(640, 480), kind="PNG", **options):
    """A file with large squares of random colours."""
    squares = Image.frombytes("RGB", (4, 4), Random(seed).randbytes(48))
    squares.resize(size, Image.Resampling.NEAREST).save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def by_url(url, **fields):
    return {"type": "image_url", "image_url": {"url": url}} | fields


def user(*parts):
    """A part is a text, an image's file, or a part as the API takes it."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return by_url(data_url(part)) if isinstance(part, bytes) else part

    return {"role": "user", "content": list(map(as_part, parts))}


def answered(messages, *parts):
    """The chat's next turn."""
    return [*messages, {"role": "assistant", "content": "I see."}, user(*parts)]


@contextmanager
def picture_server(file):
    """It answers every path with its `file`, and counts its `fetches`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.fetches += 1
            self.send_response(200)
            self.send_header("content-length", str(len(server.file)))
            self.end_headers()
            self.wfile.write(server.file)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.file, server.fetches, server.url = file, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
