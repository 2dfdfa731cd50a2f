"""`meshwright links`: the measured links that the service plans with."""

import dataclasses

from meshwright.hardware.links import scope_name
from meshwright_client import Client
from meshwright_client.report import rate_text
from meshwright_service.cli.terminal import say_json, say_table, tell


def links(forget: str | None, json_output: bool) -> None:
    """Forgets the links that `forget` names, if any, and shows the rest."""
    with Client() as client:
        if forget is not None:
            tell(f"Rates forgotten: {client.forget_links(forget)}.")
        found = client.cluster().links
    if json_output:
        for link in found:
            say_json(dataclasses.asdict(link))
    elif not found:
        tell("The service plans with published links. `meshwright check --cluster` measures them.")
    else:
        say_table(
            ["NODES", "LINKS", "RATE", "HOSTS", "MEASURED", "CHECK", "VARIABLES"],
            (
                [
                    f"{link.devices_per_host} x {link.device_kind}",
                    scope_name(link.platform, link.scope),
                    rate_text(link.bytes_per_second) + (" (TCP)" if link.over_tcp else ""),
                    link.hosts,
                    link.measured_at,
                    link.check,
                    ",".join(f"{name}={value}" for name, value in sorted(link.variables.items())) or "-",
                ]
                for link in found
            ),
        )
