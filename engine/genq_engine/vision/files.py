"""Reads an image file's bytes."""

from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from genq_protocol import JobFailed
from genq_protocol.limits import MAX_IMAGE_PIXELS

# Pillow has readers for dozens more, one of which runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def read_image(data: bytes, number: int) -> Image.Image:
    """Returns the image upright, in RGB and on white. An animation gives its first frame. `number` is for errors."""
    try:
        image: Image.Image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ValueError(f"it is {image.width} by {image.height}, more than {MAX_IMAGE_PIXELS} pixels")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which converting would clip to white.
            image = image.point(lambda level: level / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except UnidentifiedImageError:
        raise JobFailed("invalid_image", f"Image {number} is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # Each format's reader fails in its own way.
        raise JobFailed("invalid_image", f"Image {number} cannot be read: {error}") from error
