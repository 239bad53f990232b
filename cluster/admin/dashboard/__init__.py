"""The dashboard's empty shell: plain files, with no outside asset and no build step. Its data needs the admin key."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    files = [file for file in Path(__file__).parent.iterdir() if file.suffix in MEDIA_TYPES]
    return [
        Route(
            "/dashboard" if file.name == "index.html" else f"/dashboard/{file.name}",
            Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[file.suffix]),
            methods=["GET"],
        )
        for file in files
    ]
