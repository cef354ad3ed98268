"""New buckets on the emulators, reached through each cloud's own Python client.

The clients are slow to import, so each is imported by the class that uses it.
"""

import functools
import uuid
from abc import ABC, abstractmethod
from typing import Any

from cloud_servers import AWS_KEY_ID, AWS_SECRET, AZURE_ACCOUNT, AZURE_KEY


class Bucket(ABC):
    """An empty bucket. `bucket / "a/b"` is the URI of a key."""

    scheme: str

    def __init__(self, server: str) -> None:
        self.server = server
        self.name = f"b-{uuid.uuid4().hex[:12]}"
        self.uri = f"{self.scheme}://{self.name}"

    def __truediv__(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def contents(self) -> dict[str, bytes]:
        """Every object, by key."""
        return {key: self.get(key) for key in self.keys()}

    @abstractmethod
    def variables(self, server: str | None = None) -> dict[str, str]:
        """The environment that leads `plugbay` to the bucket's server, or to a proxy of it."""

    @abstractmethod
    def put(self, key: str, data: bytes, encoding: str | None = None) -> None:
        """Stores an object, with `encoding` as its Content-Encoding."""

    @abstractmethod
    def get(self, key: str) -> bytes:
        """An object's bytes, as they are stored."""

    @abstractmethod
    def keys(self) -> list[str]:
        """Every key, markers included, in order."""


class GcsBucket(Bucket):
    scheme = "gs"

    def __init__(self, server: str) -> None:
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        super().__init__(server)
        self.client = storage.Client(
            project="tests",
            credentials=AnonymousCredentials(),
            client_options={"api_endpoint": server},
        )
        self.bucket = self.client.create_bucket(self.name)

    def variables(self, server: str | None = None) -> dict[str, str]:
        return {"STORAGE_EMULATOR_HOST": server or self.server}

    def put(self, key: str, data: bytes, encoding: str | None = None) -> None:
        blob = self.bucket.blob(key)
        blob.content_encoding = encoding
        blob.upload_from_string(data, content_type="application/octet-stream")

    def get(self, key: str) -> bytes:
        return bytes(self.bucket.blob(key).download_as_bytes(raw_download=True))

    def keys(self) -> list[str]:
        return sorted(blob.name for blob in self.client.list_blobs(self.name))


@functools.cache
def _s3_client(server: str) -> Any:
    import boto3

    return boto3.client(
        "s3",
        endpoint_url=server,
        region_name="us-east-1",
        aws_access_key_id=AWS_KEY_ID,
        aws_secret_access_key=AWS_SECRET,
    )


class S3Bucket(Bucket):
    scheme = "s3"

    def __init__(self, server: str) -> None:
        super().__init__(server)
        self.client = _s3_client(server)
        self.client.create_bucket(Bucket=self.name)

    def variables(self, server: str | None = None) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": server or self.server,
            "AWS_ACCESS_KEY_ID": AWS_KEY_ID,
            "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
        }

    def put(self, key: str, data: bytes, encoding: str | None = None) -> None:
        extra = {"ContentEncoding": encoding} if encoding else {}
        self.client.put_object(Bucket=self.name, Key=key, Body=data, **extra)

    def get(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())

    def keys(self) -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))


class AzureBucket(Bucket):
    scheme = "az"

    def __init__(self, server: str) -> None:
        from azure.storage.blob import ContainerClient

        super().__init__(server)
        connection = self.variables()["AZURE_STORAGE_CONNECTION_STRING"]
        self.client = ContainerClient.from_connection_string(connection, self.name, retry_total=0)
        self.client.create_container()

    def variables(self, server: str | None = None) -> dict[str, str]:
        return {
            "AZURE_STORAGE_CONNECTION_STRING": "DefaultEndpointsProtocol=http;"
            f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};"
            f"BlobEndpoint={server or self.server}/{AZURE_ACCOUNT};"
        }

    def put(self, key: str, data: bytes, encoding: str | None = None) -> None:
        from azure.storage.blob import ContentSettings

        settings = ContentSettings(content_encoding=encoding)
        self.client.upload_blob(key, data, overwrite=True, content_settings=settings)

    def get(self, key: str) -> bytes:
        return bytes(self.client.download_blob(key, decompress=False).readall())

    def keys(self) -> list[str]:
        return sorted(self.client.list_blob_names())
