"""A real LiteLLM proxy with the config from exporters/, in an environment of its own that holds the agent's wheel."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from tests.support.upstream import running_upstream
from tests.support.waiting import eventually, free_port

ROOT = Path(__file__).parents[2]
LITELLM = "litellm[proxy]==1.108.22"  # Its `num_retries` needs tenacity, which it does not install.
KEY = "sk-dummy-key-for-a-proxy-on-loopback"
_BUNDLED = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in _BUNDLED} | {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def offline():
    """The variables that keep whatever LiteLLM tries to fetch on this machine."""
    return _OFFLINE | {"HTTPS_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1"}


def make_environment(folder):
    """As in the Makefile, pip is the fallback because only it reads a mirror set in pip.conf."""
    python, packages = folder / "bin" / "python", [LITELLM, "tenacity", ROOT / "packaging" / "agent"]
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    with_uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--refresh-package", "stormwatch-agent"]
    if subprocess.run([*with_uv, "--python", python, *packages]).returncode:
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
    return folder


@contextmanager
def running_provider():
    """The proxy asks for a list of models at times of its own. That must not use up a test's script."""
    with running_upstream() as server:

        class OnlyPosts(server.RequestHandlerClass):
            def do_GET(self):  # noqa: N802
                self.send_error(404)

        server.RequestHandlerClass = OnlyPosts
        yield server


def deployment(group, model, upstream, key="dummy", **more):
    base = upstream.url + ("/v1" if model.startswith("openai/") else "")
    return {"model_name": group, "litellm_params": {"model": model, "api_base": base, "api_key": key, **more}}


@contextmanager
def running_proxy(environment, folder, hub_url, config, **env):
    """Yields an HTTP client of the proxy."""
    pasted = yaml.safe_load((ROOT / "exporters" / "litellm" / "callback.yaml").read_text())
    settings = config.get("litellm_settings", {})
    callbacks = settings.get("callbacks", []) + pasted["litellm_settings"]["callbacks"]
    pasted["litellm_settings"] |= settings | {"callbacks": callbacks}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | pasted | {"general_settings": {"master_key": KEY}}))
    port, log = free_port(), folder / "litellm.log"
    command = [environment / "bin" / "litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    env |= offline() | {"STORMWATCH_HUB": hub_url}
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env={"PATH": os.defpath} | env, stdout=output, stderr=output)
    headers = {"authorization": f"Bearer {KEY}"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False)

    def answers():
        assert process.poll() is None, log.read_text()
        try:
            return client.get("/health/liveliness").is_success
        except httpx.TransportError:
            return False

    try:
        eventually(answers, 240)
        yield client
    finally:
        client.close()
        process.terminate()
        process.wait(60)
    assert "stormwatch: " not in log.read_text(), "the agent logged a fault or a warning"
