"""Reads the name by which a caller reached this service, so that the hub can join the two without any tracing."""

from collections.abc import Iterable
from types import FrameType

from stormwatch.core.addresses import target_of
from stormwatch.core.keys import clean_name


def called_as(server_frames: Iterable[FrameType]) -> str:
    """The `host:port` in the Host header of the ASGI or WSGI request that these frames serve, or an empty string."""
    for frame in server_frames:
        variables = (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
        if "scope" in variables and type(scope := frame.f_locals.get("scope")) is dict:
            headers = scope.get("headers")  # It may be an iterator, which the app would then find empty.
            host = dict(headers).get(b"host", b"") if type(headers) in (list, tuple) else b""  # type: ignore[arg-type]
            scheme, host = scope.get("scheme", "http"), host.decode("latin-1")
        elif "environ" in variables and type(environ := frame.f_locals.get("environ")) is dict:
            scheme, host = environ.get("wsgi.url_scheme", "http"), environ.get("HTTP_HOST")
        else:
            continue
        return clean_name(target) if host and (target := target_of(f"{scheme}://{host}")) else ""
    return ""
