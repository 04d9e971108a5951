"""A real PostgreSQL on loopback, in a temporary folder."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.programs import require
from tests.support.waiting import eventually, free_port


class Postgres:
    def __init__(self, folder):
        self._programs = Path(require("postgres")).resolve().parent
        self._folder = folder
        self._port = free_port()
        self._numbers = itertools.count()
        self._options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(folder, "nobody")
            self._options["user"] = "nobody"
        initdb = [
            self._programs / "initdb",
            "--auth=trust",
            "--username=tests",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]
        subprocess.run([*initdb, folder / "data"], check=True, **self._options)

    def start(self):
        command = [self._programs / "postgres", "-D", self._folder / "data", "-h", "127.0.0.1", "-p", str(self._port)]
        self.process = subprocess.Popen([*command, "-k", "", "-F"], **self._options)
        eventually(self._answers, timeout=60)

    def stop(self):
        """At once, with no checkpoint, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def new_database(self):
        name = f"hub_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://tests@127.0.0.1:{self._port}/{name}"

    def _answers(self):
        assert self.process.poll() is None
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
