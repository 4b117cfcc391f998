"""A picture for a first request."""

import base64
import io

from PIL import Image, ImageDraw


def red_circle() -> str:
    """A data URL, drawn here, so that the request needs no file and no network."""
    picture = Image.new("P", (96, 96))
    picture.putpalette([255, 255, 255, 220, 0, 0])
    ImageDraw.Draw(picture).ellipse((16, 16, 80, 80), fill=1)
    picture.save(file := io.BytesIO(), "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
