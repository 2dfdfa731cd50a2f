"""The clients of S3 and Google Cloud Storage, and their credentials. obstore is imported on first use."""

import functools
import os
from datetime import timedelta
from typing import Any

SETTING_PREFIXES = ("AWS_", "GOOGLE_")
"""The prefixes of the environment variables that select a store and its credentials."""
AWS_KEYS_REUSED = timedelta(minutes=8)
"""boto3 renews a role's keys before it hands out any that have under ten minutes left."""

# A request is retried for a few seconds. Longer outages are for callers, who can tell the user.
_RETRIES = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=4), "base": 2},
}
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "90s", "timeout": "4h"}
# obstore reads these itself, and Google's own library does not know them.
_OBSTORE_GOOGLE_CREDENTIALS = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)


def client_for(scheme: str, bucket: str) -> Any:
    settings = tuple(item for item in os.environ.items() if item[0].startswith(SETTING_PREFIXES))
    return _open(scheme, bucket, settings)


@functools.lru_cache(16)
def _open(scheme: str, bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
    # Without this, a thread can get `obstore.store` while another has yet to finish the package itself.
    import obstore  # noqa: F401
    from obstore.store import GCSStore, S3Store

    variables = dict(settings)
    options: dict[str, Any] = {"retry_config": _RETRIES, "client_options": dict(_TIMEOUTS)}
    if scheme == "gs":
        options["client_options"]["allow_http"] = variables.get("GOOGLE_BASE_URL", "").startswith("http:")
        if not any(variables.get(name) for name in _OBSTORE_GOOGLE_CREDENTIALS):
            from meshwright.storage.google_tokens import GoogleTokens

            options["credential_provider"] = GoogleTokens()
        return GCSStore(bucket, **options)
    if endpoint := variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL"):
        options["endpoint"], options["client_options"]["allow_http"] = endpoint, endpoint.startswith("http:")
    if not variables.get("AWS_ACCESS_KEY_ID"):
        # Profiles, single sign-on and roles, found as the AWS command line finds them.
        from obstore.auth.boto3 import Boto3CredentialProvider

        options["credential_provider"] = Boto3CredentialProvider(ttl=AWS_KEYS_REUSED)
    return S3Store(bucket, **options)
