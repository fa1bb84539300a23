"""Images travel inside the request, as data: URLs. Nothing ever opens a path or fetches a URL."""

import base64
from typing import Any, Literal

from pydantic import field_validator

from genq_protocol.limits import MAX_IMAGE_BYTES
from genq_protocol.schema import Input


def image_part(data: bytes) -> dict[str, Any]:
    """The content part for a PNG, JPEG, WebP or GIF file's bytes."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ValueError("image_part takes the file's bytes, such as Path(name).read_bytes()")
    # The worker reads the format from the bytes.
    return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{base64.b64encode(data).decode()}"}}


class ImageUrl(Input):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # OpenAI's clients send it. It changes nothing.

    @field_validator("url")
    @classmethod
    def _holds_the_bytes(cls, url: str) -> str:
        if not 0 < len(_decode(url)) <= MAX_IMAGE_BYTES:
            raise ValueError(f"an image has between 1 and {MAX_IMAGE_BYTES} bytes")
        return url

    @property
    def data(self) -> bytes:
        return _decode(self.url)


def _decode(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("genq opens no path or URL: send the bytes, with genq.image_part or a base64 data: URL")
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise ValueError("the data: URL is not valid base64") from None
