"""conda-forge's MinIO on loopback: `make build/conda/minio-server/.installed` installs it."""

import http.client
import os
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mock_store import BUCKET, KEY, SECRET
from shardload.loader.core.waiting import wait_until

PROGRAM = Path(__file__).parents[2] / "build/conda/minio-server/bin/minio"


@contextmanager
def minio(folder):
    """Its endpoint, for `s3_environment`. It has the empty bucket `BUCKET`."""
    (folder / "data" / BUCKET).mkdir(parents=True)  # It takes a folder that it finds for a bucket.
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_SITE_REGION": "us-east-1",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [PROGRAM, "server", "--quiet", "--address", address, folder / "data"]
    log = folder / "minio.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        wait_until(lambda: server.poll() is not None or _is_ready(address), 120)
        assert _is_ready(address), log.read_text()
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


def _is_ready(address):
    with suppress(OSError), closing(http.client.HTTPConnection(address, timeout=5)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False
