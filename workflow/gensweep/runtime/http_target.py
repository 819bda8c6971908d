"""A server's URL and API key, and untimed requests to it."""

import http.client
import ipaddress
import json
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from gensweep.servers.messages import HttpError, Json

AUTHORIZATION_STATUSES = (401, 403)
MAX_RESPONSE_BYTES = 2**24
MAX_DETAIL_CHARACTERS = 300
MIN_SECRET_CHARACTERS = 8  # a shorter key is a placeholder, and would match ordinary text


def is_loopback(host: str) -> bool:
    """Whether `host` names this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class HttpTarget:
    """Where requests go. Redirects are never followed, so the key goes nowhere else."""

    base_url: str
    api_key: str | None = field(default=None, repr=False)

    def build_headers(self) -> dict[str, str]:
        """The headers of every request. Compression would make a proxy buffer the stream."""
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        return headers | ({"Authorization": f"Bearer {self.api_key}"} if self.api_key else {})

    def find_proxy(self) -> str | None:
        """The proxy that the environment names for this URL. Loopback has none."""
        url = urlsplit(self.base_url)
        if is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc):
            return None
        return urllib.request.getproxies().get(url.scheme)

    def redact_key(self, text: str) -> str:
        """`text` without the key, which a server may echo."""
        if not self.api_key or len(self.api_key) < MIN_SECRET_CHARACTERS:
            return text
        escaped = json.dumps(self.api_key)[1:-1]
        for spelling in (self.api_key, escaped, escaped.replace("/", r"\/")):
            text = text.replace(spelling, "[API key]")
        return text

    def summarize_error(self, error: Any) -> str:
        """The message in a server's error, on one short line."""
        while isinstance(error, dict) and (
            inner := error.get("error") or error.get("message") or error.get("detail")
        ):
            error = inner
        return " ".join(self.redact_key(str(error)).split())[:MAX_DETAIL_CHARACTERS]

    def describe_status(self, status: int, body: bytes) -> str:
        """An HTTP error. The body of an authorization error often holds a part of the key."""
        name = f"HTTP {status} {http.client.responses.get(status, '')}".strip()
        if status in AUTHORIZATION_STATUSES:
            return name
        if 300 <= status < 400:
            return f"{name}: redirects are not followed, so set `url` to the final address"
        error = body.decode(errors="replace")
        with suppress(ValueError):
            error = json.loads(error)
        return f"{name}: {self.summarize_error(error)}".removesuffix(": ")

    def fetch_json(self, path: str, body: Json | None = None, *, timeout_s: float) -> Json:
        """GET, or with `body` POST. A response that is no JSON object gives an empty one."""
        proxy = self.find_proxy()
        opener = urllib.request.OpenerDirector()  # without the handler that follows redirects
        opener.add_handler(
            urllib.request.ProxyHandler({urlsplit(self.base_url).scheme: proxy} if proxy else {})
        )
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        data = None if body is None else json.dumps(body).encode()
        headers = self.build_headers() | {"User-Agent": "gensweep"}
        request = urllib.request.Request(self.base_url + path, data, headers)
        try:
            with opener.open(request, timeout=timeout_s) as response:
                status, content = response.status, response.read(MAX_RESPONSE_BYTES)
        except (OSError, http.client.HTTPException) as error:
            cause = self.summarize_error(getattr(error, "reason", error))
            raise HttpError(f"no response from {request.full_url}: {cause}") from None
        if status != http.HTTPStatus.OK:
            raise HttpError(self.describe_status(status, content), status)
        with suppress(ValueError):
            if isinstance(result := json.loads(self.redact_key(content.decode())), dict):
                return result
        return {}
