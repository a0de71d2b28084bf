"""A real PostgreSQL on loopback, which a test can stop and start again."""

import os
import shutil
import signal
import tempfile

from tests.support.processes import Process, free_port, run

USER = "nobody" if os.geteuid() == 0 else None


class PostgreSQL:
    def __init__(self):
        self._folder, self._databases = tempfile.TemporaryDirectory(), 0
        self.port = free_port()
        self._as = {"user": USER, "cwd": self._folder.name}
        if USER:
            shutil.chown(self._folder.name, USER)
        run("initdb", "data", "--username=test", "--encoding=UTF8", "--no-sync", **self._as)
        self.start()

    def start(self):
        place = ("-h", "127.0.0.1", "-p", self.port, "-k", self._folder.name)
        self._server = Process("postgres", "-D", "data", "-F", *place, **self._as)
        self._server.wait_for_line("ready to accept connections")

    def stop(self):
        self._server.process.send_signal(signal.SIGINT)
        self._server.process.wait()
        self._server.close()

    def new_database(self):
        self._databases += 1
        name = f"usage{self._databases}"
        run("createdb", "-h", "127.0.0.1", "-p", self.port, "-U", "test", name)
        return f"postgresql://test:secret@127.0.0.1:{self.port}/{name}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()
