"""Opening a gRPC channel, and what its errors mean for a user."""

import grpc

from meshwright_client.discovery import Endpoint, input_error, is_loopback


class ServiceError(Exception):
    """A call failed. `code` is the name of its gRPC status, such as "NOT_FOUND"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return self.args[1]


def open_channel(endpoint: Endpoint) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [
        ("grpc.enable_http_proxy", int(not is_loopback(endpoint.address))),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2_000),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", 32 * 2**20),
        # Otherwise a new client inherits the back-off of an earlier one in this process.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if not endpoint.tls:
        return grpc.insecure_channel(endpoint.address, options)
    if endpoint.name:
        options.append(("grpc.ssl_target_name_override", endpoint.name))
    return grpc.secure_channel(endpoint.address, grpc.ssl_channel_credentials(endpoint.authorities), options)


def explain(error: grpc.RpcError, endpoint: Endpoint, timeout: float | None = None) -> Exception:
    message = error.details() or "The service gave no reason."
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            return input_error(message)
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            message = _why_unreachable(message.lower(), endpoint)
        case grpc.StatusCode.DEADLINE_EXCEEDED if timeout:
            message = f"The service at {endpoint.address} did not answer in {timeout:g} seconds."
        case grpc.StatusCode.UNAUTHENTICATED:
            message = (
                f"The service at {endpoint.address} {'refused the' if endpoint.token else 'needs a'} token. "
                "Set MESHWRIGHT_TOKEN to the one that an admin gave you, or to the text of the file `token` "
                "in the service's home folder."
            )
    return ServiceError(error.code().name, message)


def _why_unreachable(details: str, endpoint: Endpoint) -> str:
    """gRPC has one status for all of these, and tells them apart only in words."""
    address = endpoint.address
    if "wrong_version_number" in details:
        return f"The service at {address} has no TLS. To send the token unencrypted, use grpc://{address}."
    if "hostname verification" in details or "peer name" in details:
        return f"The certificate of the service at {address} is for another name. Use a name that it has."
    if "certificate" in details:
        return (
            f"The certificate of the service at {address} is not trusted, or has expired. "
            "Set MESHWRIGHT_CA to the certificate of the authority that signed it."
        )
    advice = "Start one with `meshwright serve`, or set MESHWRIGHT_ADDRESS."
    if not endpoint.tls and "refused" not in details:
        advice += f" If it has TLS, use grpcs://{address}."
    return f"No service answers at {address}. {advice}"
