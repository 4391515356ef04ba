"""Private S3 servers on loopback: moto's, and a small one that denies or stalls requests."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import wait_for
from postgres_server import free_port


def _environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


class S3:
    bucket = "trials"

    def __init__(self):
        self._port = free_port()
        self.env = _environment(self._port)
        words = ["-m", "moto.server", "--host", "127.0.0.1", "--port", str(self._port)]
        self._process = subprocess.Popen(
            [sys.executable, *words], env=os.environ | self.env, stderr=subprocess.DEVNULL
        )

    def connect(self):
        """With `env` set in this process."""
        import boto3

        wait_for(self._listens)
        self.client = boto3.Session().client("s3", endpoint_url=self.env["AWS_ENDPOINT_URL"])

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def make_bucket(self):
        self.client.create_bucket(Bucket=self.bucket)

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        return {
            entry["Key"]: self.client.get_object(Bucket=self.bucket, Key=entry["Key"])[
                "Body"
            ].read()
            for entry in listed
        }

    def close(self):
        self._process.kill()
        self._process.wait()


class RestrictedS3(ThreadingHTTPServer):
    """Answers as S3 does to a user without ListBucket, and only while `answers` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.env = _environment(self.server_port)
        self.objects, self.requests, self.may_read = {}, 0, True
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.answers.set()
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.server.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200)

    def do_GET(self):
        if self.server.may_read and self.path in self.server.objects:
            self._answer(200, self.server.objects[self.path])
        else:
            self._answer(403, b"<Error><Code>AccessDenied</Code></Error>")

    def do_DELETE(self):
        self.server.objects.pop(self.path, None)
        self._answer(204)

    def _answer(self, status, body=b""):
        self.server.requests += 1
        self.server.answers.wait()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
