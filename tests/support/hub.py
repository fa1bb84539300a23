"""A stand-in for the Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

COMMIT = "c0" * 20


@dataclass
class Repository:
    folder: Path
    refusal: tuple[int, str] | None = None  # The status and error code for every file but those that are `public`.
    public: tuple[str, ...] = ()

    def refuses(self, action, filename):
        """Anyone may list the files of a gated repository."""
        if not self.refusal or filename in self.public:
            return False
        return action == "resolve" or self.refusal[1] != "GatedRepo"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").strip("/")
        name, action, revision, filename = [*path.removeprefix("org/").split("/", 3), "", "", ""][:4]
        repository = self.server.repositories.get(f"org/{name}")
        if not repository:
            self._answer(401, error="RepoNotFound")
        elif repository.refuses(action, filename):
            self._answer(repository.refusal[0], error=repository.refusal[1])
        elif revision not in ("", "main", COMMIT):
            self._answer(404, error="RevisionNotFound")
        elif action in ("", "revision"):
            self._answer(200, json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode())
        elif action == "tree" and not filename:
            files = [{"type": "file", "path": file.name, "size": 1, "oid": "0"} for file in repository.folder.iterdir()]
            self._answer(200, json.dumps(files).encode())
        elif (repository.folder / filename).is_file():
            self._answer(200, (repository.folder / filename).read_bytes())
        else:
            self._answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def _answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub():
    """Yields its URL, and the repositories by name, for the test to fill. Each name starts with `org/`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.repositories
        finally:
            server.shutdown()
