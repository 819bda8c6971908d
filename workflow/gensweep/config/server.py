"""The settings of a variant that is a server."""

import re
import shlex
from collections.abc import Sequence
from urllib.parse import urlsplit

from gensweep.config.fields import InvalidKey

GENERIC = "server"
SECRET_ARGUMENT = re.compile(
    r"(?i)(--token|(?:--|(?=\w+=))(?:[\w-]*(?:api.?key|(?:hf|auth|access).token|password|secret)))(?:=|$)"
)


def parse_url(url: str) -> str:
    """The base URL of an OpenAI-compatible API. It is stored, so it may hold no secret."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("is not an http or https URL, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("holds credentials or a query. Name the key's variable with api_key_env")
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return parts._replace(path=path or "/v1").geturl()


def check_command(command: str) -> str:
    """gensweep chooses the port, so the command must take it."""
    for word in shlex.split(command):
        if found := SECRET_ARGUMENT.match(word):
            raise ValueError(
                f"gives {found[1]} a secret, which results and reports would store. Export it as "
                "an environment variable, which the server inherits"
            )
    if "{port}" not in command:
        raise ValueError("needs {port}, as in `my_server --model {model} --port {port}`")
    return command


def check_variable_name(name: str) -> str:
    """People paste the key itself here."""
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name := name.removeprefix("$"), re.ASCII):
        raise ValueError("should name an environment variable, such as MY_KEY, and not be the key")
    return name


def check_server_keys(engines: Sequence[str], given: set[str]) -> None:
    """`given` holds the variant's keys that have a value."""
    is_generic = set(engines) == {GENERIC}
    for key in sorted(given & {"command", "url", "served_model", "api"}) if not is_generic else ():
        raise InvalidKey((key,), "applies only to `engine: server`; make a variant of its own")
    if GENERIC in engines and len(given & {"command", "url"}) != 1:
        raise InvalidKey(("engine",), "`server` needs exactly one of `command` and `url`")
    if "api_key_env" in given and "url" not in given:
        raise InvalidKey(("api_key_env",), "applies only with `url`; remove it")
