"""A stand-in for the Hub's data set API, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


def _commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.revisions, self.requests = f"http://127.0.0.1:{self.server_port}", {}, []

    def push(self, name, files, branch="main"):
        """Returns the commit."""
        self.revisions |= {(name, branch): files, (name, _commit_of(files)): files}
        return _commit_of(files)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := urllib.parse.unquote(self.path.partition("?")[0]))
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        name, action, revision, file = found.groups() if found else (None,) * 4
        if (files := self.server.revisions.get((name, revision or "main"))) is None:
            code = "RevisionNotFound" if (name, "main") in self.server.revisions else "RepoNotFound"
            return self._send(b"{}", {"X-Error-Code": code}, 404)
        sums = {each: hashlib.sha1(content).hexdigest() for each, content in files.items()}
        if action == "resolve":
            return self._send(files[file], {"X-Repo-Commit": _commit_of(files), "ETag": f'"{sums[file]}"'})
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": sums[x]} for x in files]
        return self._send(
            json.dumps(tree if action == "tree" else {"id": name, "sha": _commit_of(files)}).encode()
        )

    do_HEAD = do_GET

    def _send(self, body, headers=(), status=200):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(monkeypatch, cache):
    """The library in this process asks it, and no other."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
        hub.shutdown()
