"""An S3 server on loopback: moto, made as strict as S3 about signatures, policies and copies.

moto's own check of policies knows no conditions, so it cannot limit a listing to a prefix.
"""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

REGION = "us-east-1"
_CREDENTIALS = Credentials("limited", "secret")
_STORE = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


class LoggedRequest(NamedTuple):
    """action: GET, HEAD, PUT, POST, DELETE, LIST or COPY. key: of a LIST, its prefix."""

    action: str
    key: str
    status: int


@dataclass
class StrictS3:
    """One bucket, whose only credentials are limited to the keys under `prefix`.

    A `name` is a key without the prefix. The settings may be changed while the server runs.

    latency: the seconds added to each request.
    copy_seconds: the silence before a CopyObject answers. Arrow gives up after 3 seconds.
    hides_missing: whether a missing key gives 403, as it does to those who may not list a bucket.
    fails: tells from a request's action and key whether to answer it with an error.
    most_in_flight: the largest number of requests that were open at once.
    """

    prefix: str = "team/"
    latency: float = 0.0
    copy_seconds: float = 5.0
    hides_missing: bool = False
    fails: Callable[[str, str], bool] = lambda action, key: False
    log: list[LoggedRequest] = field(default_factory=list)
    most_in_flight: int = 0

    def __post_init__(self) -> None:
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.port = 0
        self._moto = create_backend_app("s3")
        self._lock, self._n_in_flight = threading.Lock(), 0

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a process reaches this server, and no other, by `uri`."""
        return {
            "AWS_ACCESS_KEY_ID": _CREDENTIALS.access_key,
            "AWS_SECRET_ACCESS_KEY": _CREDENTIALS.secret_key,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
        }

    def uri(self, name: str = "") -> str:
        """Make the URI of a name, with the region and the endpoint as options."""
        options = f"scheme=http&endpoint_override=127.0.0.1:{self.port}&region={REGION}"
        return f"s3://{self.bucket}/{quote(self.prefix + name, safe='/ ')}?{options}"

    def put(self, name: str, content: bytes | str) -> None:
        """Store an object without a request."""
        content = content.encode() if isinstance(content, str) else content
        _STORE.put_object(self.bucket, self.prefix + name, content)

    def put_folder(self, name: str, folder: Path) -> None:
        """Store every file in and below a local folder, without a request."""
        for file in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{name}/{file.relative_to(folder).as_posix()}", file.read_bytes())

    def objects(self) -> dict[str, bytes]:
        """Map each name to its content, without a request."""
        keys = _STORE.get_bucket(self.bucket).keys
        return {key.removeprefix(self.prefix): keys[key].value for key in list(keys)}

    @contextmanager
    def serving(self) -> Iterator["StrictS3"]:
        """Serve an empty bucket from threads of this process."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        _STORE.create_bucket(self.bucket, REGION)
        server = make_server("127.0.0.1", 0, self._application, threaded=True)
        self.port = server.port
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield self
        finally:
            server.shutdown()

    def _application(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        request = Request(environ)
        action, key = request.method, request.path[len(self.bucket) + 2 :]
        if action == "GET" and not key:
            action, key = "LIST", request.args.get("prefix", "")
        elif "x-amz-copy-source" in request.headers:
            action = "COPY"
        with self._lock:
            self._n_in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._n_in_flight)
        time.sleep(self.latency + self.copy_seconds * (action == "COPY"))
        response = self._answer(request, action, key)
        with self._lock:
            self._n_in_flight -= 1
            self.log.append(LoggedRequest(action, key, response.status_code))
        return response(environ, start_response)

    def _answer(self, request: Request, action: str, key: str) -> Response:
        if not _is_signed(request):
            return _error(request, 403, "SignatureDoesNotMatch")
        if not request.path.startswith(f"/{self.bucket}") or not key.startswith(self.prefix):
            return _error(request, 403, "AccessDenied")
        if self.fails(action, key):
            # Clients do not repeat this one by themselves, so a test can count its attempts.
            return _error(request, 400, "InvalidRequest")
        is_plain_read = action in ("GET", "HEAD") and not request.args
        if is_plain_read and (stored := _STORE.get_object(self.bucket, key)):
            return _content(request, stored)
        response = Response.from_app(self._moto, request.environ, buffered=True)
        if response.status_code == 404 and self.hides_missing:
            return _error(request, 403, "AccessDenied")
        return response


def _is_signed(request: Request) -> bool:
    """Check the request's Signature Version 4 against the path as it arrived."""
    pattern = r"Credential=(\w+)/.*SignedHeaders=([^,]+), *Signature=(\w+)"
    found = re.search(pattern, request.headers.get("Authorization", ""))
    if not found or found[1] != _CREDENTIALS.access_key:
        return False
    pairs = parse_qsl(request.query_string.decode(), keep_blank_values=True)
    url = f"http://{request.host}{quote(request.path)}?{urlencode(pairs, quote_via=quote)}"
    headers = {name: request.headers.get(name, "") for name in found[2].split(";")}
    signed = AWSRequest(request.method, url, headers)
    signed.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = S3SigV4Auth(_CREDENTIALS, "s3", REGION)
    # botocore leaves out some headers that other clients sign.
    signer.headers_to_sign = lambda _: signed.headers
    text = signer.string_to_sign(signed, signer.canonical_request(signed))
    return bool(signer.signature(text, signed) == found[3])


def _content(request: Request, stored: Any) -> Response:
    """Answer a read without moto's routing, whose CPU time a benchmark would count as latency."""
    response = Response(content := stored.value, mimetype="binary/octet-stream")
    response.headers["ETag"], response.last_modified = stored.etag, stored.last_modified
    return response.make_conditional(request, accept_ranges=True, complete_length=len(content))


def _error(request: Request, status: int, code: str) -> Response:
    with suppress(ClientDisconnected):
        request.get_data()
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Response(body, status, mimetype="application/xml")
