"""Images as small records of files. Pixels exist only while something needs them."""

from __future__ import annotations

import base64
import functools
import io
import os
import re
import shutil
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import xxhash
from PIL import ImageCms, ImageOps

MOST_PIXELS = 50_000_000
MOST_BYTES = 200_000_000
FETCH_SECONDS = 30
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow would run Ghostscript on an EPS
SUFFIXES = tuple(f".{name.lower()}" for name in (*FORMATS, "jpg", "jfif", "tif", "pgm", "heic", "svg"))
BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[\w+/=\s]{20}")  # how PNG, JPEG, GIF and WebP begin
PAYLOAD_KEYS = ("bytes", "image", "image_url", "url", "data", "base64", "source", "path")
EXIF_ORIENTATION = 0x0112


class BadImage(ValueError):
    """The message completes the sentence "FILE, row N: ..."."""


@dataclass(frozen=True)
class Image:
    """What ranks send each other. Equal records give equal pixels."""

    digest: str  # of the file's bytes
    size: tuple[int, int]  # the width and the height with which it goes to the processor
    tokens: int = 0  # the placeholders that its features replace
    grid: tuple[int, ...] = ()  # with M-RoPE: its frames, rows and columns of patches
    path: str = field(default="", compare=False, repr=False)
    data: bytes | None = field(default=None, compare=False, repr=False)  # until it has a path

    def read(self) -> bytes:
        if self.data is not None:
            return self.data
        data = _read_file(Path(self.path))
        if xxhash.xxh3_128_hexdigest(data) != self.digest:
            raise BadImage(f"the image {self.path} has changed since it was first read")
        return data

    def in_full(self) -> PIL.Image.Image:
        with _opened(self.read(), f"the image {self.path}".strip()) as stored:
            return as_shown(stored)

    def for_the_model(self) -> PIL.Image.Image:
        return self.in_full().resize(self.size, PIL.Image.Resampling.BICUBIC)

    def as_data_url(self) -> str:
        data = self.read()
        with _opened(data, "the image") as stored:
            return f"data:{stored.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


_lately_shown = functools.lru_cache(maxsize=16)(Image.in_full)  # so that a group decodes its images once


@dataclass(frozen=True)
class InColumn:
    """An image in a row. Rewards and environments get deep copies of columns, and only then is it decoded."""

    image: Image

    def __deepcopy__(self, _: object) -> PIL.Image.Image:
        return _lately_shown(self.image).copy()

    def __str__(self) -> str:
        return self.image.path


def as_shown(stored: PIL.Image.Image) -> PIL.Image.Image:
    """In RGB as a viewer shows it: upright, in its colour profile, and on white where it is transparent."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # more than 8 bits of grey, which `convert` would clip at 255
        levels = np.nan_to_num(np.asarray(image)).clip(0, 65535)
        whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))  # 32 bits have no fixed range
        white = next(level for level in whites if levels.max() <= level)
        image = PIL.Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile := stored.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers also ignore a profile that is damaged or does not fit
            colours = image if image.mode in ("CMYK", "L") else image.convert("RGB")
            standard = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(colours, io.BytesIO(profile), standard, outputMode="RGB") or image
    shown = PIL.Image.new("RGB", image.size, "white")
    shown.paste(image.convert("RGB"), mask=opacity)
    return shown


def _check_pixels(size: tuple[int, int], title: str) -> None:
    if not 0 < size[0] * size[1] <= MOST_PIXELS:
        raise BadImage(f"{title} has {size[0]:,} x {size[1]:,} pixels, and the limit is {MOST_PIXELS:,} in all")


@contextmanager
def _opened(data: bytes, title: str) -> Iterator[PIL.ImageFile.ImageFile]:
    """Only the header is read, until the block asks for pixels."""
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as stored:
            _check_pixels(stored.size, title)
            yield stored
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"{title} has more than the limit of {MOST_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"{title} is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders share no narrower base
        raise BadImage(f"{title} cannot be decoded: {error}") from error


def _read_file(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise BadImage(f"there is no image file {str(path)[:300]!r}")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadImage(f"the image {path} has more than the limit of {MOST_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"the image {path} cannot be read: {error.strerror}") from error


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
            data = response.read(MOST_BYTES + 1)
    except Exception as error:  # http.client's errors are no OSError
        raise BadImage(f"the image {url[:200]!r} cannot be fetched: {error}") from error
    if len(data) > MOST_BYTES:
        raise BadImage(f"the image {url[:200]!r} has more than the limit of {MOST_BYTES:,} bytes")
    return data


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _local_path(text: str, folder: Path) -> Path:
    if text.lower().startswith("file://"):
        text = urllib.parse.unquote(text[len("file://") :])
    path = folder / os.path.expanduser(text)
    return path.absolute() if os.path.exists(path) else Path(str(path).replace("\\", "/")).absolute()


def payload(value: object) -> object:
    """What a block, or a cell of the `datasets` Image type, holds. None if it only marks a place."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in PAYLOAD_KEYS if value.get(key) is not None), None)
    return value


def is_picture(value: object) -> bool:
    """Whether it holds pixels itself."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
    return isinstance(value, PIL.Image.Image)


def looks_like_an_image(value: object) -> bool:
    value = payload(value)
    if not isinstance(value, str):
        return is_picture(value) or isinstance(value, bytes)
    text = value.strip()
    return bool(text.startswith("data:") or BARE_BASE64.match(text) or text.lower().endswith(SUFFIXES))


def names_an_image(value: object, folder: Path) -> bool:
    """A column called `image` may also hold something else, such as the name of a container."""
    if isinstance(text := payload(value), str) and not looks_like_an_image(text):
        return _is_url(text.strip()) or os.path.isfile(_local_path(text.strip(), folder))
    return looks_like_an_image(value)


def leave_encoded(feature: object) -> None:
    """Have `datasets` give the bytes of the images among its features."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            leave_encoded(inner)
    elif hasattr(feature, "feature"):  # a list
        leave_encoded(feature.feature)


def opened_lazily(value: object) -> object:
    """With PIL images for the cells of the `datasets` Image type. Each is decoded only if its pixels are used."""
    if isinstance(value, list):
        return [opened_lazily(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"bytes", "path"}:
        return {key: opened_lazily(item) for key, item in value.items()}
    try:
        picture = PIL.Image.open(io.BytesIO(value["bytes"] or _read_file(Path(value["path"]))), formats=FORMATS)
        return ImageOps.exif_transpose(picture) if "exif" in picture.info else picture
    except Exception:  # `ImageStore.take` says what is wrong
        return value


class ImageStore:
    """Makes records of images. One that is not a file yet becomes one, which any rank can read when it needs it."""

    def __init__(self, max_pixels: int, fetches_urls: bool) -> None:
        self.max_pixels, self.fetches_urls = max_pixels, fetches_urls
        self.folder: Path | bool = True  # True leaves the bytes in the records, and False drops them
        self.step: Callable[[], int | None] = lambda: None  # None during start-up

    def take(self, value: object, folder: Path | None) -> Image:
        """Relative paths begin at `folder`. Without one, no file is read. Only the header is checked."""
        value, title, path = payload(value), "the image", ""
        if isinstance(value, str):
            data, path = self._named(value.strip(), folder)
            title = f"the image {path}".strip()
        elif isinstance(value, bytes):
            data = value
        elif isinstance(value, PIL.ImageFile.ImageFile) and value.tile and isinstance(value.fp, io.BytesIO):
            data = value.fp.getvalue()  # it has not been decoded, and so not changed
        elif isinstance(value, PIL.Image.Image | np.ndarray) and is_picture(value):
            data = self._encoded(PIL.Image.fromarray(value) if isinstance(value, np.ndarray) else value)
        else:
            raise BadImage(f"an image must be a path, a URL, bytes or a PIL image, not {type(value).__name__}")
        with _opened(data, title) as stored:
            width, height = stored.size
            # A PNG would be decoded to find its EXIF data, and Pillow gives a TIFF's size upright.
            has_exif = "exif" in stored.info or b"eXIf" in data
            if has_exif and stored.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8):
                width, height = height, width
        scale = min((self.max_pixels / (width * height)) ** 0.5, 1)
        size = max(int(width * scale), 1), max(int(height * scale), 1)
        return Image(xxhash.xxh3_128_hexdigest(data), size, path=path, data=None if path else data)

    def _named(self, text: str, folder: Path | None) -> tuple[bytes, str]:
        """The bytes, and the path if they are a file."""
        if text.startswith("data:") or BARE_BASE64.match(text):
            try:
                return base64.b64decode(text.rpartition(",")[2] + "=="), ""
            except ValueError:
                raise BadImage("the image's base64 text is damaged") from None
        if _is_url(text):
            if not self.fetches_urls:
                raise BadImage(f"the image {text[:200]!r} is a URL; to fetch such, set model.vision.fetch_urls=true")
            return _fetch(text), ""
        if folder is None:
            raise BadImage("an image must be a data URL here, and not the name of a file")
        path = _local_path(text, folder)
        return _read_file(path), str(path)

    @staticmethod
    def _encoded(picture: PIL.Image.Image) -> bytes:
        _check_pixels(picture.size, "the image")
        try:
            as_shown(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
        except (OSError, ValueError, SyntaxError) as error:
            raise BadImage(f"the image cannot be decoded: {error}") from error
        return file.getvalue()

    def keep(self, image: Image) -> Image:
        """The record, with a path in place of its bytes."""
        if image.data is None or self.folder is True:
            return image
        if self.folder is False:
            image.in_full()  # nothing can check it later
            return replace(image, data=None)
        with _opened(image.data, "the image") as stored:
            name = f"{image.digest}.{str(stored.format).lower()}"
        step = self.step()
        path = self.folder / ("data" if step is None else f"step_{step}") / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # other ranks and threads may write the same image
            partial.write_bytes(image.data)
            partial.replace(path)
        return replace(image, path=str(path), data=None)

    def remove_steps_before(self, step: int) -> None:
        if isinstance(self.folder, Path):
            for path in self.folder.glob("step_*"):
                if int(path.name.removeprefix("step_")) < step:
                    shutil.rmtree(path, ignore_errors=True)
