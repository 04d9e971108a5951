"""See retry storms while error dashboards are still green, and switch them off."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from stormwatch.core.version import __version__

if TYPE_CHECKING:
    from stormwatch.agent.api.breakers import breaker_changed
    from stormwatch.agent.api.limit import deadline, limit, time_left
    from stormwatch.agent.api.middleware import StormwatchMiddleware
    from stormwatch.agent.api.predicate import may_retry
    from stormwatch.agent.api.retry import retry
    from stormwatch.agent.install import install, uninstall
    from stormwatch.agent.sampler import CountingSampler
    from stormwatch.agent.tracing.processor import StormwatchSpanProcessor
    from stormwatch.guard.refused import RefusedError
else:
    # Each name is imported at first use, so that an app loads only what it uses, and a command loads no agent.
    _MODULES = {
        "CountingSampler": "agent.sampler",
        "RefusedError": "guard.refused",
        "StormwatchMiddleware": "agent.api.middleware",
        "StormwatchSpanProcessor": "agent.tracing.processor",
        "breaker_changed": "agent.api.breakers",
        "deadline": "agent.api.limit",
        "install": "agent.install",
        "limit": "agent.api.limit",
        "may_retry": "agent.api.predicate",
        "retry": "agent.api.retry",
        "time_left": "agent.api.limit",
        "uninstall": "agent.install",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_import_module(f"stormwatch.{_MODULES[name]}"), name))

    def __dir__():
        return __all__


__all__ = [
    "CountingSampler",
    "RefusedError",
    "StormwatchMiddleware",
    "StormwatchSpanProcessor",
    "__version__",
    "breaker_changed",
    "deadline",
    "install",
    "limit",
    "may_retry",
    "retry",
    "time_left",
    "uninstall",
]
