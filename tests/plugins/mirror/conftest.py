"""A real S3 server on the loopback, and a gate before it that can hold uploads up."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support import free_port, wait_until

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    program = shutil.which("minio", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("needs MinIO, which `make test` installs")
    pytest.importorskip("s3fs")  # once, for all the forks
    port, folder = free_port(), tmp_path_factory.mktemp("minio")
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]

    def is_ready():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
            return True
        return False

    with subprocess.Popen(command, env=settings | {"HOME": str(folder)}) as server:
        try:
            wait_until(is_ready)
            yield port
        finally:
            server.kill()


class Gate:
    """Passes connections on to the server, until a request holds the bytes `stalls_at`."""

    def __init__(self, port):
        self.stalls_at, self.stalled = None, threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while chunk := source.recv(2**16):
                if self.stalls_at and chunk.startswith(b"PUT") and self.stalls_at in chunk.partition(b"\r\n")[0]:
                    self.stalled.set()
                    while source.recv(2**16):
                        pass
                    break
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Bucket:
    def __init__(self, port):
        import s3fs

        self.gate, self.name = Gate(port), uuid.uuid4().hex
        self.url = f"s3://{self.name}/runs/a"
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")
        self.files.mkdir(self.name)

    def names(self, run="a"):
        self.files.invalidate_cache()
        return [each.partition(f"/runs/{run}/")[2] for each in self.files.find(f"{self.name}/runs/{run}/")]

    def steps(self, run="a"):
        return sorted(int(each.split("/")[2][5:13]) for each in self.names(run) if each.endswith("manifest.json"))


@pytest.fixture
def bucket(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
    for name, value in (settings | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    made = Bucket(minio)
    monkeypatch.setenv("AWS_ENDPOINT_URL", made.gate.endpoint)
    with made.gate.listener:
        yield made
