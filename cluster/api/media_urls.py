"""Media from data URLs, and from the hosts that the operator allows. Never from a local path."""

import asyncio
import base64
import contextlib
import fnmatch
import ipaddress
import socket
from collections.abc import Callable, Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from aiohttp.abc import ResolveResult
from pydantic_core import SchemaValidator, core_schema
from yarl import URL

from omnistage.stages.errors import InputError, quoted
from omnistage.stages.request.options import Limits

_MOST_REDIRECTS = 5
_PIECE = 2**18
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Six times as fast as the standard library's decoder.
_CLEAN_BASE64 = SchemaValidator(core_schema.bytes_schema(), {"val_json_bytes": "base64"})


def check_url(url: URL, allowed: Sequence[str]) -> bool:
    """Whether the host is allowed by name. One that only a wildcard allows must have a public address."""
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(f"the URL is {quoted(str(url))}, expected a data: or http(s): URL")
    names = url.host.lower(), f"{url.host.lower()}:{url.port}"
    patterns = [pattern.lower() for pattern in allowed]
    if any(name in patterns for name in names if "*" not in name):
        return True
    if not any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns):
        raise InputError(f"the host {quoted(url.host)} is not in server.allowed_media_hosts; send a data: URL")
    if ":" in url.host or url.host.replace(".", "").isdigit():  # aiohttp asks no resolver about these
        check_public(url.host)
    return False


def check_public(address: str) -> None:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    if not parsed.is_global or parsed.is_multicast:
        raise InputError("the host's address is not public, so server.allowed_media_hosts must name it exactly")


class PublicResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that the connection then uses."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for each in found:
            check_public(each["host"])
        return found


class MediaLoader:
    """For one request, whose downloads share one allowance of bytes and of time."""

    def __init__(
        self, allowed_hosts: Sequence[str], limits: Limits, hold: Callable[[int], None] = lambda size: None
    ) -> None:
        self._allowed = allowed_hosts
        self._limits = limits
        self._hold = hold
        self._downloaded = 0
        self._deadline = asyncio.get_running_loop().time() + limits.max_download_seconds

    async def load(self, source: str | bytes, bare_base64: bool = False) -> bytes:
        if isinstance(source, bytes):
            return source
        if source[:5].lower() == "data:" or (bare_base64 and ":" not in source[:8]):
            return await asyncio.to_thread(_decode, source) if len(source) > 4 * _PIECE else _decode(source)
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._download(URL(source))
        except TimeoutError:
            seconds = self._limits.max_download_seconds
            raise InputError(f"the download passed max_download_seconds, which is {seconds:g}") from None
        except InputError:
            raise
        except (aiohttp.ClientError, ValueError) as error:
            raise InputError(f"cannot fetch {quoted(source)}: {type(error).__name__}") from None

    async def _download(self, url: URL) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            resolver = None if check_url(url, self._allowed) else PublicResolver()
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=resolver)) as session,
                session.get(url, allow_redirects=False, headers={"User-Agent": "omnistage"}) as response,
            ):
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise InputError(f"{quoted(str(url))} answered with status {response.status}")
                self._check_size(self._downloaded + (response.content_length or 0))
                pieces = []
                async for piece in response.content.iter_chunked(_PIECE):
                    self._downloaded += len(piece)
                    self._check_size(self._downloaded)
                    self._hold(len(piece))
                    pieces.append(piece)
                return b"".join(pieces)
        raise InputError(f"the URL redirects more than {_MOST_REDIRECTS} times")

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_mb * 2**20:
            raise InputError(f"the downloads pass max_body_mb, which is {self._limits.max_body_mb:g}")


def _decode(source: str) -> bytes:
    """In pieces, since one long call would hold the interpreter's lock against the streams in flight."""
    header, _, payload = source.partition(",") if source[:5].lower() == "data:" else (";base64", "", source)
    if not header.lower().endswith(";base64"):
        return _unquoted(payload)
    with contextlib.suppress(ValueError):  # most are clean, and need none of the passes below
        starts = range(0, len(payload), _PIECE)
        return b"".join(_CLEAN_BASE64.validate_python(payload[at : at + _PIECE]) for at in starts)
    data = _unquoted(payload) if "%" in payload else payload.encode()
    pieces = (data[at : at + _PIECE].translate(_URL_SAFE, b" \t\r\n") for at in range(0, len(data), _PIECE))
    data = b"".join(pieces)
    data += b"=" * (-len(data) % 4)
    try:
        return b"".join(base64.b64decode(data[at : at + _PIECE], validate=True) for at in range(0, len(data), _PIECE))
    except ValueError:
        raise InputError("it is not valid base64") from None


def _unquoted(text: str) -> bytes:
    """In pieces, since the library makes an object for each escape. No piece ends within one."""
    pieces = []
    start = 0
    while start < len(text):
        end = start + _PIECE
        escape = text.rfind("%", end - 2, end)
        if escape >= 0:
            end = escape
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
