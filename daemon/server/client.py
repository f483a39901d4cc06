"""How the commands call a running daemon. They find its address and token in its state folder."""

import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

import msgspec

from ..errors import DaemonUnreachable
from .tls import trusting_only
from .token import CERTIFICATE, TOKEN, URL


class Client:
    def __init__(self, state: Path) -> None:
        try:
            self.url, self._token = ((state / name).read_text().strip() for name in (URL, TOKEN))
            trust = trusting_only(state / CERTIFICATE) if self.url.startswith("https:") else None
        except FileNotFoundError:
            cause = "no daemon is running with this state folder; name another with --state"
            raise DaemonUnreachable(cause, state) from None
        # No proxy may see the token.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

    def status_page(self, with_token: bool) -> str:
        return f"{self.url}/?token={self._token}" if with_token else f"{self.url}/"

    def get(self, path: str) -> bytes:
        request = urllib.request.Request(
            f"{self.url}/api/v1/{path}", headers={"Authorization": f"Bearer {self._token}"}
        )
        try:
            with self._opener.open(request, timeout=30) as response:
                return bytes(response.read())
        except urllib.error.URLError as error:
            raise DaemonUnreachable(f"the daemon does not answer: {error.reason}", self.url) from None

    def json(self, path: str, **query: object) -> Any:
        return msgspec.json.decode(self.get(f"{path}?{urllib.parse.urlencode(query)}" if query else path))
