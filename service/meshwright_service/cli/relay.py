"""`meshwright relay`."""

import threading

from meshwright_service.cli.signals import on_interrupt
from meshwright_service.cli.terminal import say
from meshwright_service.relay import Listener, ray_token


def relay(host: str, port: int, ray_address: str) -> None:
    interrupted = threading.Event()
    with (
        Listener(host, port, ray_address, ray_token()) as listener,
        on_interrupt(lambda _: interrupted.set()),
    ):
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        say(f"Relaying on {f'[{host}]' if ':' in host else host}:{listener.socket.getsockname()[1]}")
        interrupted.wait()
        listener.shutdown()
