"""Builds the programs that these tests run. The results are kept in the virtual environment, for the next run."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_NPM = "npm install --no-package-lock --ignore-scripts --no-audit --no-fund"
_QUICKLY = "-buildvcs=false -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w'"  # Optimising takes most of a build.
_BUILDER = "go.opentelemetry.io/collector/cmd/builder@v0.164.0"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
_STEPS = {
    "collector": [
        f"go run {_QUICKLY} {_BUILDER} --config builder.yaml --skip-compilation",
        f"go build -C dist {_QUICKLY} -o ../collector .",
    ],
    "go": [f"go build {_QUICKLY} -o app ."],
    "grafana": [_NPM],
    "java": [
        f"mvn --quiet --batch-mode {_COPY_JARS} -DoutputDirectory=lib -Dmdep.stripVersion",
        "mv lib/opentelemetry-javaagent.jar .",
        "javac -classpath 'lib/*' App.java",
    ],
    "node": [f"{_NPM} --engine-strict"],
    "oidc": [_NPM],
}


def built(name):
    """The folder that holds a built copy of the folder `name` beside this file."""
    source, folder = Path(__file__).with_name(name), Path(sys.prefix, "languages", name)
    inputs = repr([_STEPS[name], *(path.read_bytes() for path in sorted(source.iterdir()))])
    stamp = folder / f".built-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    if not stamp.exists():
        for old in folder.glob(".built-*"):
            old.unlink()
        shutil.copytree(source, folder, dirs_exist_ok=True)
        for step in _STEPS[name]:
            result = subprocess.run(step, shell=True, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                pytest.fail(f"`{step}` failed. CONTRIBUTING.md lists what it needs.\n{result.stdout}{result.stderr}")
        stamp.touch()
    return folder
