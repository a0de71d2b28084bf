"""A real PostgreSQL on loopback, which a test can stop and start again."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

from tests.support.processes import Process, free_port, run

USER = "nobody" if os.geteuid() == 0 else None


class PostgreSQL:
    def __init__(self, user="test", password="secret"):
        self._user, self._password = user, password
        self._folder, self._databases = tempfile.TemporaryDirectory(), 0
        self.port = free_port()
        self._as = {"user": USER, "cwd": self._folder.name}
        if USER:
            shutil.chown(self._folder.name, USER)
        Path(self._folder.name, "password").write_text(password)
        login = (f"--username={user}", "--auth=scram-sha-256", "--pwfile=password")
        run("initdb", "data", *login, "--encoding=UTF8", "--no-sync", **self._as)
        self.start()

    def start(self):
        place = ("-h", "127.0.0.1", "-p", self.port, "-k", self._folder.name)
        self._server = Process("postgres", "-D", "data", "-F", *place, **self._as)
        self._server.wait_for_line("ready to accept connections")

    def stop(self):
        self._server.process.send_signal(signal.SIGINT)
        self._server.process.wait()
        self._server.close()

    def new_database(self, name=None, encoding="UTF8"):
        self._databases += 1
        name = name or f"usage{self._databases}"
        login = os.environ | {"PGPASSWORD": self._password}
        server = "-h", "127.0.0.1", "-p", self.port, "-U", self._user
        run("createdb", *server, "-E", encoding, "-T", "template0", "--locale=C", name, env=login)
        return f"postgresql://{self._user}:{self._password}@127.0.0.1:{self.port}/{name}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()
