"""The URLs that a job may give in place of a path."""

import re

from meshwright.schema.errors import InputError


def is_url(path: str) -> bool:
    scheme, separator, _ = path.partition("://")
    return bool(separator) and "/" not in scheme


def check_location(key: str, path: str) -> None:
    """Raises unless `path` is a plain path, or a well-formed `gs://` or `s3://` URL."""
    if not is_url(path):
        return
    scheme, _, rest = path.partition("://")
    if scheme not in ("gs", "s3"):
        raise InputError(
            f"{key}: {scheme}:// is not supported. Use gs://, s3:// or a path that every host can see."
        )
    bucket, *parts = rest.removesuffix("/").split("/")
    # The URL is not quoted: what stands in for the bucket may be a password.
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.ASCII):
        raise InputError(
            f"{key}: expected a bucket's name after {scheme}://, as in {scheme}://bucket/folder."
        )
    if not {"", ".", ".."}.isdisjoint(parts):
        raise InputError(f"{key}: {path} has a part that is empty, . or .., which a bucket does not resolve.")
