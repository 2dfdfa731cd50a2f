"""The processes of `senders`. Jobs that send to the same host with the same credentials share one."""

import asyncio
import contextlib
import fnmatch
import itertools
import json
import os
import site
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

_INHERITED = ("PATH", "LANG", "LC_*", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "SSL_CERT_*", "*_CA_BUNDLE")
_INHERITED_IN_ANY_CASE = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_LONGEST_ANSWER = 2**20
_IDLE_SECONDS = 60
# Each library gives up much sooner by itself, unless a server answers byte by byte.
_CALL_SECONDS = 600
_LEAVING_SECONDS = 2


class SendError(Exception):
    """The message is from a library or a server, and may hold a secret."""


class Sender:
    """One process. It ends when no one has used it for a while."""

    def __init__(self, kind: str, variables: Mapping[str, str]) -> None:
        self._calls = asyncio.Queue[bytes | None]()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers, self._users = itertools.count(), 0
        self._idle: asyncio.TimerHandle | None = None
        self.has_ended = False
        self.task = asyncio.create_task(self._run(kind, variables))

    def hold(self) -> None:
        self._users += 1
        if self._idle:
            self._idle.cancel()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.end)

    def end(self) -> None:
        self.has_ended = True
        self._calls.put_nowait(None)

    def send(self, run: str, verb: str, **arguments: Any) -> int:
        """Does not wait for the answer."""
        call = {"number": (number := next(self._numbers)), "run": run, "verb": verb, "arguments": arguments}
        self._calls.put_nowait(json.dumps(call).encode() + b"\n")
        return number

    async def call(self, run: str, verb: str, **arguments: Any) -> Any:
        if self.has_ended:
            raise SendError("The process that sends has ended")
        number = self.send(run, verb, **arguments)
        self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._answers[number]
        except TimeoutError:
            self.end()
            raise SendError("The server did not answer in time") from None
        finally:
            del self._answers[number]

    async def _run(self, kind: str, variables: Mapping[str, str]) -> None:
        why = "The process that sends has ended"
        try:
            with tempfile.TemporaryDirectory(prefix="mw-sender-", ignore_cleanup_errors=True) as scratch:
                why = await self._serve(kind, variables, scratch) or why
        except OSError as error:
            why = f"The process that sends could not start: {error.strerror}"
        finally:
            self.has_ended = True
            for answer in (answer for answer in self._answers.values() if not answer.done()):
                answer.set_exception(SendError(why))

    async def _serve(self, kind: str, variables: Mapping[str, str], scratch: str) -> str:
        """Returns why the process gave up, if it said so."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "meshwright_service.senders", kind, scratch),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,  # A library's warnings may hold credentials.
            cwd=scratch,
            env=_environment(scratch) | dict(variables),
            start_new_session=True,  # Ctrl-C stops a job, whose last steps must still be sent.
            limit=_LONGEST_ANSWER,
        )
        assert process.stdin is not None
        assert process.stdout is not None
        writing = asyncio.create_task(self._write(process.stdin))
        reading = asyncio.create_task(self._read(process.stdout))
        try:
            await asyncio.wait([writing, reading], return_when=asyncio.FIRST_COMPLETED)
            return reading.result() if reading.done() else ""
        finally:
            self.has_ended = True
            writing.cancel()
            reading.cancel()
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _LEAVING_SECONDS)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _write(self, stream: asyncio.StreamWriter) -> None:
        while call := await self._calls.get():
            stream.write(call)

    async def _read(self, stream: asyncio.StreamReader) -> str:
        async for line in stream:
            if not line.endswith(b"\n"):  # The process was killed while it wrote.
                break
            if (answer := json.loads(line))["number"] is None:
                return answer["error"]
            if (waiting := self._answers.get(answer["number"])) and not waiting.done():
                if "error" in answer:
                    waiting.set_exception(SendError(answer["error"]))
                else:
                    waiting.set_result(answer["value"])
        return ""


class Senders:
    def __init__(self) -> None:
        self._senders: dict[tuple[object, ...], Sender] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def hold(self, kind: str, host: str, variables: Mapping[str, str]) -> Sender:
        """`kind` is a module of `senders`. Call `release` on the result when done."""
        self._senders = {key: sender for key, sender in self._senders.items() if not sender.has_ended}
        if (key := (kind, host, *variables.items())) not in self._senders:
            self._senders[key] = sender = Sender(kind, variables)
            self._tasks.add(sender.task)
            sender.task.add_done_callback(self._tasks.discard)
        self._senders[key].hold()
        return self._senders[key]

    async def close(self) -> None:
        for sender in self._senders.values():
            sender.end()
        await asyncio.gather(*self._tasks)


def _environment(home: str) -> dict[str, str]:
    """It has none of the service's credentials, and a home folder with no `.netrc` or settings in it."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.upper() in _INHERITED_IN_ANY_CASE or any(fnmatch.fnmatchcase(name, x) for x in _INHERITED)
    }
    if paths := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment | {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
