"""A real S3 server on this machine, which keeps its objects as files."""

import os
import shutil
import socket
import subprocess

from helpers import ROOT, free_port, wait_until

RCLONE = shutil.which("rclone", path=os.pathsep.join([str(ROOT / ".venv-s3/bin"), os.environ["PATH"]]))
KEY = "an-access-key"
SECRET = "a-secret-that-must-stay-one"


class S3Server:
    """`s3://bucket/NAME` is the folder `bucket / NAME`, for a client with this `environment`."""

    def __init__(self, folder):
        self.bucket = folder / "bucket"
        self.bucket.mkdir(parents=True)
        self.port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        options = [f"--addr=127.0.0.1:{self.port}", f"--auth-key={KEY},{SECRET}", "--config="]
        self.process = subprocess.Popen(
            [RCLONE, "serve", "s3", self.bucket.parent, *options], stderr=subprocess.DEVNULL
        )
        wait_until(self._answers, 30)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
