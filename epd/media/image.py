"""Read an image's size from its header, and decode it to the picture that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from epd.errors import RequestError
from epd.media.content import Content
from epd.media.deadline import Deadline
from epd.models.recipe import Size

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Image editors write more XMP text into a PNG than pillow allows by default.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)

Picture = Image.Image

# The formats are listed, because some of pillow's others run external programs on the bytes.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_BAND_PIXELS = 1 << 20
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright_size(size: tuple[int, int], orientation: int) -> Size:
    return Size(*size[::-1]) if orientation >= 5 else Size(*size)


def upright(picture: Picture, orientation: int) -> Picture:
    return picture.transpose(TO_UPRIGHT[orientation]) if orientation in TO_UPRIGHT else picture


def check_pixels(size: tuple[int, int], most: int) -> None:
    if not 0 < size[0] * size[1] <= most:
        raise RequestError(
            f"it has {size[0]} by {size[1]} pixels, and the limit is {most:,} (max_image_pixels)."
        )


class Images:
    def __init__(self, max_pixels: int) -> None:
        self.max_pixels = max_pixels
        if Image.MAX_IMAGE_PIXELS:  # pillow's own limit is process-wide, and may be below ours
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)

    def probe(self, content: Content, deadline: Deadline) -> Size:
        """The upright size, without decoding a pixel."""
        with self._open(content, deadline) as image:
            return upright_size(image.size, _orientation(image))

    def decode(self, content: Content, deadline: Deadline, least: Size | None = None) -> Picture:
        """Upright 8-bit RGB over white. A JPEG may be decoded smaller, down to the size `least`."""
        with self._open(content, deadline) as image:
            orientation = _orientation(image)
            if least:
                image.draft(None, upright_size(least, orientation))
            return upright(_as_rgb(image), orientation)

    @contextmanager
    def _open(self, content: Content, deadline: Deadline) -> Iterator[Picture]:
        try:
            image = Image.open(content.open(deadline), formats=_FORMATS)
            check_pixels(image.size, self.max_pixels)
            yield image
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise RequestError(
                f"it has more pixels than the limit of {self.max_pixels:,} (max_image_pixels)."
            ) from None
        except UnidentifiedImageError:
            raise RequestError(
                f"the data is not an image in a known format ({', '.join(_FORMATS)})."
            ) from None
        except Exception as error:  # pillow's decoders raise errors of many kinds on damaged files
            raise RequestError(f"the image cannot be decoded ({error}).") from error


def file_of(picture: Picture) -> bytes:
    """A caller's PIL image as an uncompressed file, which is then handled like any other file."""
    try:
        picture.load()
        rgb = upright(_as_rgb(picture), _orientation(picture))
        rgb.save(file := io.BytesIO(), "BMP")
    except Exception as error:
        raise RequestError(f"the image cannot be read ({error!r}). Is its file closed?") from error
    return file.getvalue()


def _orientation(image: Picture) -> int:
    if image.format == "TIFF":  # pillow applies a TIFF's orientation itself
        return 1
    try:
        # PNG's own getexif would decode the pixels, to look for EXIF data behind them.
        orientation = Picture.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows the picture however its EXIF data is damaged
        return 1
    return int(orientation) if orientation in TO_UPRIGHT else 1


def _as_rgb(image: Picture) -> Picture:
    _scale_transparent_colour(image)
    image.load()
    if image.mode.startswith("I") or image.mode == "F":
        image = _deep_grey(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # convert CMYK by its colour profile, if readable
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    # Convert in bands. Each step on the whole image would copy it, and hold the GIL for long.
    rgb, rows = Image.new("RGB", image.size, None), max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        if image.has_transparency_data:
            band = Image.alpha_composite(
                Image.new("RGBA", band.size, "white"), band.convert("RGBA")
            )
        rgb.paste(band.convert("RGB"), (0, top))
    return rgb


def _scale_transparent_colour(image: Picture) -> None:
    """pillow brings a PNG's samples to 8 bits, but not the colour that it marks as transparent."""
    tiles, colour = getattr(image, "tile", None), image.info.get("transparency")
    if image.format != "PNG" or not tiles or colour is None:
        return
    if (stored := tiles[0].args) == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in colour)
    elif (levels := {"L;2": 3, "L;4": 15}.get(stored)) and colour <= levels:
        image.info["transparency"] = colour * 255 // levels


def _deep_grey(image: Picture) -> Picture:
    """Scale to 8 bits: a plain conversion would clip 16 bits to white, and floats to black."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            grey = 255 - grey  # a TIFF in which zero is white
    else:  # these modes define no white level, so take the first usual level that fits
        values = np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
        peak = float(values.max())
        white = next((n for n in (1, 255, 65535)[image.mode == "I" :] if peak <= n), peak)
        grey = (values * (255 / white) + 0.5).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)
