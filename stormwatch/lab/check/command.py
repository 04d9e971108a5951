"""Starts the command that is being checked, and ends it with everything that it started."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

import psutil

from stormwatch.core.errors import ExplainedError
from stormwatch.lab.check.provider import HUB_PATH

_DUMMY_KEY = "sk-stormwatch-check"
_GRACE_SECONDS = 1


def environment_for(url: str) -> dict[str, str]:
    """This process's variables, changed so that SDKs call the provider at `url` and hold no real key."""
    variables = dict(os.environ, STORMWATCH_CHECK_URL=url, STORMWATCH_HUB=url + HUB_PATH)
    # LangChain and LiteLLM read the later names of each provider, and prefer them.
    variables |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1")
    variables |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"), url)
    variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), _DUMMY_KEY)
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)
    direct = ",".join(filter(None, ("127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY"))))
    return variables | {"NO_PROXY": direct, "no_proxy": direct}


class CheckedCommand:
    """The user's command, in a session of its own so that its processes can be found even after it has exited."""

    def __init__(self, arguments: Sequence[str], url: str) -> None:
        try:
            # Its output goes to standard error, which leaves standard output to the report.
            self._process = subprocess.Popen(arguments, env=environment_for(url), stdout=2, start_new_session=True)
        except OSError as error:
            raise ExplainedError(f"Cannot run {arguments[0]!r}: {error.strerror}.") from error

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def processes(self) -> set[psutil.Process]:
        """The processes in its session that still run, and their descendants, which may have left the session."""
        found: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self._process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found |= {process, *process.children(recursive=True)}
        return found

    def end(self) -> None:
        """Ask its processes to stop, and then kill those that remain and any that they have started since."""
        asked = self.processes()
        for process in asked:
            with suppress(psutil.Error):
                process.terminate()
        _, remaining = psutil.wait_procs(asked, timeout=_GRACE_SECONDS)
        for process in {*remaining, *self.processes()}:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
