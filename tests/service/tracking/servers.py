"""What trackers and webhooks send to, all on loopback, and how to read what has arrived."""

import contextlib
import http.server
import json
import os
import signal
import socket
import struct
import subprocess
import threading
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest

from meshwright_client import Notice
from tests.service.fakes import wait_for

_SERVER_PYTHON = Path(
    os.environ.get("MLFLOW_SERVER_PYTHON") or Path(__file__).parents[3] / ".venv-mlflow/bin/python"
)
_BLOCK_BYTES, _HEADER_BYTES = 32_768, 7
_WHOLE, _LAST = 1, 4


def notices(job):
    """Those so far. Unlike `watch`, the log does not wait for the job to end."""
    if job.status().ended:
        return [event.text for event in job.watch() if isinstance(event, Notice)]
    return [line.text for line in job.logs()]


def notice(job, part):
    return wait_for(lambda: next((text for text in notices(job) if part in text), None))


@dataclass
class Request:
    path: str
    headers: dict
    body: object


class Listener(http.server.ThreadingHTTPServer):
    """It keeps each request, and answers it with `status` once `may_answer` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.requests, self.accepted, self.status, self.location = [], [], 200, None
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A caller may have gone."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        status = server.status
        server.requests.append(request := Request(self.path, dict(self.headers), json.loads(body or "null")))
        server.may_answer.wait()
        if status == 200:
            server.accepted.append(request.body)
        # As careless servers do, it repeats what it was sent.
        text = f"No: {self.path} {self.headers.get('Authorization')}".encode()
        self.send_response(status)
        if server.location:
            self.send_header("Location", server.location)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class MlflowServer:
    """`mlflow server` on SQLite. It is read through its REST API, and not by the library that wrote to it."""

    def __init__(self, folder):
        if not _SERVER_PYTHON.exists():
            pytest.skip("needs the MLflow server that .ci/run installs, or MLFLOW_SERVER_PYTHON")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._folder, self.host = folder, f"127.0.0.1:{self._port}"
        self.url = f"http://{self.host}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        flags = ["--host", "127.0.0.1", "--port", str(self._port), "--workers", "1"]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [
                    _SERVER_PYTHON,
                    "-m",
                    "mlflow",
                    "server",
                    "--backend-store-uri",
                    "sqlite:///runs.db",
                    *flags,
                ],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder), **quiet},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self):
        def answers():
            assert self._process.poll() is None, (self._folder / "server.log").read_text()
            with contextlib.suppress(OSError):
                return self.call("experiments/search", {"max_results": 1})
            return None

        wait_for(answers, 300)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._process.wait()

    def call(self, path, body=None, **query):
        url = f"{self.url}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.load(answer)

    def runs(self, job):
        """Those of a job, the first one first."""
        experiments = self.call("experiments/search", {"max_results": 100})["experiments"]
        query = {
            "experiment_ids": [experiment["experiment_id"] for experiment in experiments],
            "filter": f"tags.`meshwright.job` = '{job.id}'",
        }
        runs = [
            run["info"]
            | {part: {x["key"]: x["value"] for x in run["data"].get(part, [])} for part in ("params", "tags")}
            | {"metrics": [metric["key"] for metric in run["data"].get("metrics", [])]}
            for run in self.call("runs/search", query).get("runs", [])
        ]
        return sorted(runs, key=lambda run: run["tags"]["meshwright.run"])

    def history(self, run, name="loss"):
        """Every (step, value) that the server holds, twice if it holds it twice."""
        found = self.call("metrics/get-history", run_id=run["run_id"], metric_key=name, max_results=25_000)
        assert not found.get("next_page_token")
        return sorted((int(metric.get("step", 0)), metric["value"]) for metric in found.get("metrics", []))


class OfflineRun:
    """What all of W&B's files below a folder hold. Each is a LevelDB log of protocol buffers."""

    def __init__(self, folder):
        from wandb.proto.wandb_internal_pb2 import Record

        self.files = sorted(Path(folder).rglob("*.wandb"))
        self.rows, self.runs, self.exit_codes = [], [], []
        for record in (Record.FromString(data) for file in self.files for data in _records_in(file)):
            match record.WhichOneof("record_type"):
                case "history":
                    self.rows.append(_values(record.history.item))
                case "run":
                    self.runs.append(record.run)
                case "exit":
                    self.exit_codes.append(record.exit.exit_code)

    @property
    def config(self):
        return _values(self.runs[-1].config.update)

    def history(self, name="loss"):
        return [(row["_step"], row[name]) for row in self.rows if name in row]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records_in(file):
    try:
        data, position, record = file.read_bytes(), _HEADER_BYTES, b""
    except FileNotFoundError:  # It is being written anew.
        return
    while position + _HEADER_BYTES <= len(data):
        if (left := -position % _BLOCK_BYTES) and left < _HEADER_BYTES:
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + _HEADER_BYTES : (position := position + _HEADER_BYTES + size)]
        if kind in (_WHOLE, _LAST) and position <= len(data):
            yield record
            record = b""
