"""Images as data URLs, for HTML reports and an index's thumbnails."""

import base64
import io

from siglip_eval.data.image_decoding import decode_image
from siglip_eval.data.rows import ImageRef


def encode_data_url(content: bytes, media_type: str) -> str:
    """Encode bytes as a data URL.

    Args:
        content: The bytes.
        media_type: Their MIME type.

    Returns:
        The base64 URL.
    """
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def create_thumbnail_url(ref: ImageRef, max_side: int = 160) -> str:
    """Create a JPEG thumbnail to embed in an HTML page.

    Args:
        ref: The image.
        max_side: The maximum width and height in pixels.

    Returns:
        A data URL, or '' if the image cannot be read or decoded.
    """
    try:
        image = decode_image(ref.read(), min_side=max_side)
    except (OSError, ValueError):
        return ""
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    # Saving would otherwise copy the source's comment into a page that gets shared.
    image.save(buffer, "JPEG", quality=80, comment=b"")
    return encode_data_url(buffer.getvalue(), "image/jpeg")
