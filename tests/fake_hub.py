"""The part of the Hugging Face Hub that downloads use, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import constants

MODEL = "org/model"


class FakeHub(ThreadingHTTPServer):
    """Holds one model, which a `token` gates. A mirror serves files, but no listings and no error codes."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token, self.is_mirror = None, False
        self.commits, self.branches, self.downloads = {}, {}, []
        self.after_download = lambda name: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *details) -> None:
        self.shutdown()
        super().__exit__(*details)

    def stand_in(self, monkeypatch, cache: Path, token: str) -> None:
        """For the real Hub, in this process and in those that it starts."""
        variables = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "HF_TOKEN": token}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def push(self, folder: Path, branch: str = "main") -> str:
        commit = self.branches[branch] = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        if hub.is_mirror and self.path.startswith("/api/"):
            return self._reply(404, {})
        if not path.startswith(f"/{MODEL}/"):
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = [*path.removeprefix(f"/{MODEL}/").split("/", 2), ""][:3]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "revision":
            listing = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, {}, json.dumps(listing).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": _id(files[name])} for name in files]
            return self._reply(200, {}, json.dumps(tree).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download(name)
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{_id(files[name])}"'}, files[name])

    do_HEAD = do_GET

    def log_message(self, *arguments) -> None:
        pass

    def _reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _id(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
