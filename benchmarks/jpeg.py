"""A non-differentiable reward."""

import io

from PIL import Image


def get_file_size(image: Image.Image) -> float:
    """Return the size in bytes at JPEG quality 95."""
    image.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.tell()
