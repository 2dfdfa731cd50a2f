"""Posts to a webhook."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

_PATIENCE_SECONDS = 15


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def post(run: str, url: str, message: dict[str, Any]) -> int:
    """Returns the answer's status. Its text is never read, since it may repeat the URL."""
    headers = {"Content-Type": "application/json", "User-Agent": "Meshwright"}
    request = urllib.request.Request(url, json.dumps(message, allow_nan=False).encode(), headers)
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_PATIENCE_SECONDS) as response:
            return response.status
    except urllib.error.HTTPError as refusal:
        return refusal.code
    except http.client.HTTPException:
        raise ValueError("The server's answer is not HTTP") from None
