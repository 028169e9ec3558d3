"""Lists a prefix of S3-compatible storage and signs its URLs. The bytes then come by plain HTTP."""

import os
from typing import Any, NamedTuple

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .errors import SourceUnavailable

_SIGNATURE_LIFE_S = 24 * 3600


class S3Object(NamedTuple):
    url: str
    etag: str


def list_objects(url: str) -> dict[str, S3Object]:
    """Everything under s3://bucket/prefix, by relative name. Credentials and endpoint are AWS's usual settings."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    prefix += "/" if prefix else ""
    try:
        client = _client()
        return {
            item["Key"].removeprefix(prefix): S3Object(
                client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": item["Key"]}, _SIGNATURE_LIFE_S),
                item["ETag"],
            )
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
            for item in page.get("Contents", ())
        }
    except (BotoCoreError, ClientError, ValueError) as error:
        raise SourceUnavailable(
            f"listing it failed: {error}. Check AWS_ENDPOINT_URL, AWS_REGION and your credentials. "
            "To use an instance's role, set AWS_EC2_METADATA_DISABLED=false."
        ) from None


def open_session() -> botocore.session.Session:
    """A session that asks the cloud's metadata address for credentials only if the user has opted in."""
    session = botocore.session.Session()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    return session


def _client() -> Any:
    session = open_session()
    signature = "s3v4" if session.get_credentials() else UNSIGNED
    config = Config(signature_version=signature, defaults_mode="standard", retries={"total_max_attempts": 2})
    return session.create_client("s3", config=config)
