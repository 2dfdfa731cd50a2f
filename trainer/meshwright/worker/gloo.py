"""Sets the address of CPU collectives. JAX has no setting for that, so this uses its private modules."""

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory


def keep_cpu_collectives_on(address: str) -> None:
    """By default Gloo listens wherever the host's name resolves to: the network, or on Debian loopback."""

    def make_client() -> object:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    register_backend_factory("cpu", make_client, fail_quietly=False)
