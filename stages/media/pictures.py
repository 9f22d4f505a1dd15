"""Bytes to RGB pictures, as a person's viewer shows them."""

import io
import threading
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from omnistage.stages.errors import InputError
from omnistage.stages.options import Limits

# Pillow's other readers include EPS, which runs Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "ICO", "PPM", "TGA"]
_PDF_DPI = 144
_PDF_LONGEST_SIDE = 4096
_pdfium_lock = threading.Lock()  # PDFium is not thread-safe

Image.MAX_IMAGE_PIXELS = None  # `Limits.max_pixels` takes its place


def decode_pictures(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    """One picture, or one for each page of a PDF or TIFF."""
    try:
        yield from _pdf_pages(data, limits) if data.lstrip()[:5] == b"%PDF-" else _frames(data, limits)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError("it is not a picture or a PDF in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
        raise InputError(f"the file is damaged or cut off: {error}") from None


def _check_pages(pages: int, limits: Limits) -> None:
    if pages > limits.max_pages:
        raise InputError(f"it has {pages} pages, and max_pages is {limits.max_pages}")


def _frames(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    formats = _FORMATS
    if data[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = [*formats, "HEIF"]
    file = Image.open(io.BytesIO(data), formats=formats)
    pages = getattr(file, "n_frames", 1) if file.format == "TIFF" else 1
    _check_pages(pages, limits)
    for page in range(pages):
        if page:
            file.seek(page)
        if file.width * file.height > limits.max_pixels:
            raise InputError(f"it has {file.width}x{file.height} pixels, and max_pixels is {limits.max_pixels}")
        yield _as_shown(file)


def _as_shown(picture: Image.Image) -> Image.Image:
    profile = picture.info.get("icc_profile")
    picture = _eight_bit(ImageOps.exif_transpose(picture))
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("L", "LA") else "RGBA")
        alpha = picture.getchannel("A")
    if picture.mode not in ("RGB", "L", "CMYK"):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    picture = _in_srgb(picture, profile)
    return picture if alpha is None else Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep pictures to white."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    values = np.nan_to_num(np.asarray(picture, np.float32))
    white = 65535 if picture.mode != "F" else 1 if values.max() <= 1 else 255
    grey = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                srgb = ImageCms.createProfile("sRGB")
                picture = ImageCms.profileToProfile(picture, source, srgb, outputMode="RGB") or picture
        except (ImageCms.PyCMSError, OSError):
            pass  # viewers too show a picture whose profile is broken
    return picture.convert("RGB")


def _pdf_pages(data: bytes, limits: Limits) -> Iterator[Image.Image]:
    import pypdfium2

    with _pdfium_lock:
        document = pypdfium2.PdfDocument(data)
        document.init_forms()
        pages = len(document)
    try:
        _check_pages(pages, limits)
        for index in range(pages):
            with _pdfium_lock:
                page = document[index]
                width, height = page.get_size()
                fitting = (limits.max_pixels / (width * height)) ** 0.5
                bitmap = page.render(scale=min(_PDF_DPI / 72, _PDF_LONGEST_SIDE / max(width, height), fitting))
                picture = bitmap.to_pil().convert("RGB")
                bitmap.close()
                page.close()
            yield picture
    finally:
        with _pdfium_lock:
            document.close()
