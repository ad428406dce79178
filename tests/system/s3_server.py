"""A real S3 store on loopback: SeaweedFS, with its telemetry off."""

import contextlib
import json
import secrets
import socket
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from harness import start_process, wait_until
from team_server import TOOLS_DIRECTORY

BUCKET = "team"


def find_free_ports(count):
    """Bound at the same time, so that they are distinct."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    def __init__(self, directory):
        self.directory = directory
        names = [f"{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
        self.ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "MLFLOW_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.environment["MLFLOW_S3_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            region_name=self.environment["AWS_DEFAULT_REGION"],
            config=Config(retries={"total_max_attempts": 1}),
        )

    @contextlib.contextmanager
    def run(self):
        keys = {
            "accessKey": self.environment["AWS_ACCESS_KEY_ID"],
            "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"],
        }
        identity = {"name": "mlflow", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = self.ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        command = [TOOLS_DIRECTORY / "weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        log_path = self.directory / "weed.log"
        with (
            contextlib.ExitStack() as cleanup,
            log_path.open("w") as log,
            start_process(command, cwd=self.directory, env={"HOME": str(self.directory)}, stdout=log) as process,
        ):
            cleanup.callback(self._remove_sockets)
            wait_until(lambda: process.poll() is not None or self._try_create_bucket())
            assert process.poll() is None, log_path.read_text()
            yield self

    @contextlib.contextmanager
    def deny(self, bucket, action):
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        statement = {"Effect": "Deny", "Principal": "*", "Action": action, "Resource": resources}
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        self.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
        try:
            yield
        finally:
            self.client.delete_bucket_policy(Bucket=bucket)

    def list_keys(self, substring=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        return [entry["Key"] for page in pages for entry in page.get("Contents", []) if substring in entry["Key"]]

    def _try_create_bucket(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.client.create_bucket(Bucket=BUCKET)
        return None

    def _remove_sockets(self):
        """SeaweedFS creates them in /tmp, and leaves them there when it is killed."""
        for port in self.ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
