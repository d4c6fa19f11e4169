"""The fsspec options for a remote cohort: timeouts, connection limits, proxy and credentials."""

from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from fsspec.config import conf

READ_TIMEOUT_SECONDS = 30
MAX_CONNECTIONS = 64  # the loader's number of concurrent reads
CREDENTIAL_OPTIONS = ("headers", "auth", "cookies", "params")


def build_filesystem_options(protocol: str, url: str) -> dict[str, Any]:
    """Return the arguments of `fsspec.filesystem(protocol)` for reading under `url`."""
    if protocol in ("http", "https"):
        return _build_http_options(url)
    if protocol in ("s3", "s3a"):
        configured_kwargs = (conf.get("s3", {}) | conf.get("s3a", {})).get("config_kwargs", {})
        return {"config_kwargs": {"max_pool_connections": MAX_CONNECTIONS} | configured_kwargs}
    return {}


def format_unsent_credentials_hint(url: str) -> str:
    """Return an error suffix if the fsspec config has HTTP credentials that name no host.

    Such credentials are never sent. Without any, or if `url` is not HTTP(S), the result is empty.
    """
    shared_options = _get_shared_http_options()
    option_names = shared_options.keys() | shared_options.get("client_kwargs", {}).keys()
    if not url.startswith(("http://", "https://")) or option_names.isdisjoint(CREDENTIAL_OPTIONS):
        return ""
    return (
        ' (credentials under "https" or "http" in the fsspec config are not sent; move them '
        f'under "https://{urlsplit(url).netloc}", and use an https:// URL)'
    )


def _build_http_options(url: str) -> dict[str, Any]:
    """Return HTTP options that include credentials only if they are configured for this origin.

    Credentials require an `https://` URL. The options also set the environment's proxy and
    `READ_TIMEOUT_SECONDS`, and disable fsspec's retries.
    """
    from aiohttp import ClientTimeout

    # fsspec applies its "https" and "http" sections to both schemes and to every host.
    shared_options, url_parts = _get_shared_http_options(), urlsplit(url)
    options: dict[str, Any] = {name: None for name in CREDENTIAL_OPTIONS if name in shared_options}
    options["headers"] = {}
    options["client_kwargs"] = {
        name: value
        for name, value in shared_options.get("client_kwargs", {}).items()
        if name not in CREDENTIAL_OPTIONS
    }
    # aiohttp's trust_env would find the proxy too, but would also send passwords from ~/.netrc.
    proxy = getproxies().get(url_parts.scheme)
    if proxy and "proxy" not in shared_options and not proxy_bypass(url_parts.netloc):
        options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
    if url_parts.scheme == "https":
        for section_name, host_options in conf.items():
            if _normalize_origin(section_name) == _normalize_origin(f"https://{url_parts.netloc}"):
                options |= host_options
    # The default timeout limits a whole download, and fsspec's retries would multiply the store's.
    timeout = ClientTimeout(sock_connect=READ_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
    return options | {"timeout": timeout, "retries": 0}


def _get_shared_http_options() -> dict[str, Any]:
    """Return the options that the fsspec config sets for all HTTP and HTTPS hosts."""
    return {**conf.get("http", {}), **conf.get("https", {})}


def _normalize_origin(origin: str) -> str:
    return origin.lower().removesuffix("/").removesuffix(":443")
