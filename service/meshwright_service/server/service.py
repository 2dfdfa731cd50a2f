"""Runs the scheduler, the API and the dashboard on one event loop, in a thread of its own."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Set
from pathlib import Path
from typing import Self

import grpc
import uvicorn

from meshwright.storage import StorageRoot
from meshwright_service.api import make_server
from meshwright_service.cluster import Cluster
from meshwright_service.dashboard import Health, Keys, make_dashboard, viewing_key
from meshwright_service.jobs import Deliveries, Operations
from meshwright_service.scheduler import Scheduler
from meshwright_service.server.home import SESSIONS_FILE, ServeError
from meshwright_service.server.ports import Ports
from meshwright_service.store import Store
from meshwright_service.tracking import Dispatcher

_GRACE_SECONDS = 1
_TICK_SECONDS = 0.05
_MOST_PAGE_CONNECTIONS = 200


class Service:
    """Serves from entering until leaving. Meanwhile no other thread may use the store."""

    def __init__(
        self,
        store: Store,
        cluster: Cluster,
        storage: StorageRoot,
        ports: Ports,
        token: str,
        view_token: str | None = None,
        allowed_hosts: Set[str] = frozenset(),
        home: Path | None = None,
    ) -> None:
        """`home` is where trackers' offline files go. By default that is the store's folder."""
        self._store, self._ports, self._token = store, ports, token
        self._view_token = view_token or viewing_key(token)
        self._operations = Operations.on(store, cluster, storage, token, allowed_hosts)
        self.dispatcher = Dispatcher(Deliveries(store, allowed_hosts), home or store.reports.path.parent)
        self._scheduler = Scheduler(
            store, cluster, storage.compile_cache, other_gangs=self._operations.jobs.planning.gangs
        )
        self._ready = concurrent.futures.Future[None]()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="service", daemon=True)
        self.drained = threading.Event()
        """Set when, after `drain`, no job has workers."""

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.set()
        self._thread.join()

    def drain(self) -> None:
        """Has every job save and give up its hosts. They go on when a service next starts on this store."""
        self._scheduler.draining = True

    def check(self) -> None:
        if not self._thread.is_alive():
            raise ServeError("The service has failed, for the reason above.")

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    async def _serve(self) -> None:
        api = await make_server(self._operations)
        self._ports.api.close()  # gRPC cannot take over a socket.
        tls = self._ports.tls
        try:
            if tls:
                api.add_secure_port(
                    self._ports.api_binding, grpc.ssl_server_credentials([(tls.key, tls.chain)])
                )
            else:
                api.add_insecure_port(self._ports.api_binding)
        except RuntimeError:
            other = " If it is free, gRPC cannot use --tls-key: use an RSA or P-256 key." if tls else ""
            raise ServeError(f"--port: {self._ports.api_binding} is taken. Choose another.{other}") from None
        await api.start()
        health = Health(lambda: self._scheduler.passed_at, tls.expires_at if tls else None)
        sessions_file = self._store.reports.path.with_name(SESSIONS_FILE)
        pages = make_dashboard(self._operations, Keys(self._token, self._view_token), health, sessions_file)
        # No access log: a sign-in link has the token in it.
        config = uvicorn.Config(
            pages,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
            limit_concurrency=_MOST_PAGE_CONNECTIONS,
        )
        config.load()
        config.ssl = tls.context if tls else None
        dashboard = uvicorn.Server(config)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(dashboard.serve([self._ports.dashboard]))
            loops = [
                tasks.create_task(loop) for loop in (self._scheduler.run(), self._operations.sweeps.tend())
            ]
            loops.append(tasks.create_task(self.dispatcher.run()))
            self._ready.set_result(None)
            while not self._leaving.is_set():
                await asyncio.sleep(_TICK_SECONDS)
                if self._scheduler.draining and not any(job.gang for job in self._store.live_jobs()):
                    self.drained.set()
            for loop in loops:
                loop.cancel()
            dashboard.should_exit = True
            await api.stop(_GRACE_SECONDS)
