"""Get and put whole S3 objects through boto3, for two things that Arrow's client cannot do.

Arrow sends a HEAD before each GET, and it cannot abort an upload: dropping a stream commits it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from raymiml.core.executor import fork_safe_lock

_N_ATTEMPTS = 3
_N_CONNECTIONS = 64
# botocore repeats a failed request, but not one whose answer breaks off.
_BROKEN_OFF = (
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)
_ERROR_CLASSES = {"NoSuchKey": FileNotFoundError, "AccessDenied": PermissionError}

# A loader process that is forked while another thread holds the lock would wait for ever.
_making_client = fork_safe_lock()


class S3Object:
    """The object at Arrow's `path`, in the bucket at the URI `root`. A failure is an OSError."""

    def __init__(self, root: str, region: str, path: str) -> None:
        with _making_client, _as_os_errors():
            self._client = _client(root, region, os.getpid())
        bucket, _, key = path.partition("/")
        self._names = {"Bucket": bucket, "Key": key}

    def get(self) -> bytes:
        """Read the object with one request."""
        with _as_os_errors():
            for _ in range(_N_ATTEMPTS - 1):
                body = self._client.get_object(**self._names)["Body"]
                with suppress(*_BROKEN_OFF):
                    return bytes(body.read())
            return bytes(self._client.get_object(**self._names)["Body"].read())

    def put(self, content: IO[bytes]) -> None:
        """Upload a file, in parts if it is large. An upload that does not finish is aborted."""
        with _as_os_errors():
            self._client.upload_fileobj(content, **self._names)

    def check_writable(self) -> None:
        """Raise if an upload would be refused. The object is left as it is."""
        with _as_os_errors():
            upload = self._client.create_multipart_upload(**self._names)
        with suppress(OSError), _as_os_errors():
            self._client.abort_multipart_upload(**self._names, UploadId=upload["UploadId"])


@lru_cache(maxsize=32)
def _client(root: str, region: str, process_id: int) -> Any:
    """Make a client that reads the URI as Arrow does, once per process and bucket."""
    parts = urlsplit(root, allow_fragments=False)
    options = dict(parse_qsl(parts.query))
    keys = [unquote(key) if key else None for key in (parts.username, parts.password)]
    defaults = botocore.session.get_session()
    # One lost answer about a node's role would leave this process without credentials for good.
    defaults.set_config_variable("metadata_service_num_attempts", _N_ATTEMPTS)
    session = boto3.Session(*keys, region_name=region or None, botocore_session=defaults)
    scheme, endpoint = options.get("scheme", "https"), options.get("endpoint_override")
    is_verified = options.get("tls_verify_certificates", "true").lower() not in ("false", "0")
    return session.client(
        "s3",
        endpoint_url=f"{scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        use_ssl=scheme == "https",
        verify=is_verified and (options.get("tls_ca_file_path") or options.get("tls_ca_dir_path")),
        config=Config(
            signature_version="s3v4" if session.get_credentials() else UNSIGNED,
            max_pool_connections=_N_CONNECTIONS,
            retries={"mode": "standard"},
            proxies={},
            # Many S3-compatible servers do not know the optional checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        raise _ERROR_CLASSES.get(code, OSError)(str(error)) from error
    except exceptions.BotoCoreError as error:
        raise OSError(str(error)) from error
