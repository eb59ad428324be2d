"""moto's S3 server on loopback, with a log of its requests and faults to switch on."""

import io
import logging
import os
import threading
import uuid
from contextlib import contextmanager

import fsspec
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET_KEY = "dummy-secret-key-of-the-tests"


class S3Server:
    def __init__(self):
        self.bucket = f"team-{uuid.uuid4().hex[:8]}"  # moto's buckets outlive its server
        self.url = f"s3://{self.bucket}/runs"
        self.requests = []  # (method, path)
        self.ignores_conditions = False
        # fault(method, path, body) may give a status to answer with. A negative one is given after the request is done.
        self.fault = lambda method, path, body: None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._turn = threading.Lock()  # moto looks for an object and then writes it, where S3 does both at once

    def __call__(self, environ, respond):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        self.requests.append((method, path))
        if self.ignores_conditions:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        status = self.fault(method, path, body)
        with self._turn:
            if not status:
                return list(self._moto(environ, respond))
            if status < 0:
                list(self._moto(environ, lambda *_: None))
        respond(f"{abs(status)} Fault", [("Content-Type", "application/xml")])
        code = "AccessDenied" if status == 403 else "InternalError"
        return [f"<Error><Code>{code}</Code><Message>You sent {SECRET_KEY}</Message></Error>".encode()]

    @property
    def files(self):
        """A client that knows nothing of Tuneyard."""
        return fsspec.filesystem("s3", use_listings_cache=False)

    def names(self, below=""):
        root = f"{self.bucket}/runs/{below}".rstrip("/")
        return [name.removeprefix(f"{root}/") for name in self.files.find(root)]

    def read(self, name):
        return self.files.cat_file(f"{self.url}/{name}")

    def objects(self):
        """Every object's content by its key, without a request."""
        with self._turn:
            return {name: key.value for name, key in self._backend.get_bucket(self.bucket).keys.items()}

    def replace_objects(self, objects):
        with self._turn:
            for name in list(self._backend.get_bucket(self.bucket).keys):
                self._backend.delete_object(self.bucket, name)
            for name, content in objects.items():
                self._backend.put_object(self.bucket, name, content)

    @property
    def _backend(self):
        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def weights_fetched(self):
        """The runs whose weights were downloaded. An adapter may bring its base model, in a second file."""
        gets = [path for method, path in self.requests if method == "GET"]
        weights = [path for path in gets if path.endswith((".safetensors", ".pt", ".bin"))]
        assert len(set(weights)) == len(weights), "a file was downloaded twice"
        assert not [path for path in weights if path.endswith(".pt")], "a checkpoint was downloaded"
        return list(dict.fromkeys(path.split("/")[4] for path in weights))


@contextmanager
def s3_server(monkeypatch):
    s3 = S3Server()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    clients = fsspec.get_filesystem_class("s3")
    clients.clear_instance_cache()
    # The library's own retries would hide the faults from ours, and take seconds.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"total_max_attempts": 1}}})
    monkeypatch.setattr(clients, "retries", 1)
    try:
        s3.files.mkdir(s3.bucket)
        yield s3
    finally:
        clients.clear_instance_cache()
        server.shutdown()
