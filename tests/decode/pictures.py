"""Pictures to decode, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image, ImageOps

from tests.datasets import write_samples


def picture(width, height, seed=0):
    """Patches of colour with some grain, as in a photograph."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(20, 236, (9, 11, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    grain = random.integers(-8, 9, (height, width, 1))
    return Image.fromarray((np.asarray(patches) + grain).clip(0, 255).astype(np.uint8))


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(image, orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, format, exif=exif, **({"quality": 92} if format == "JPEG" else {}))


def shown(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def center_crop(image, side, resize=None):
    """As torchvision's Resize and CenterCrop do it."""
    short = resize or side
    width, height = (int(short * one / min(image.size)) for one in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), Image.BILINEAR).crop((left, top, left + side, top + side))


def difference(tensor, image):
    """The mean difference in levels between [3, height, width] and a picture."""
    return float(np.abs(np.asarray(tensor).transpose(1, 2, 0).astype(int) - np.asarray(image)).mean())


def stored(url, files, **options):
    return write_samples(url, ({"data": file, "number": number} for number, file in enumerate(files)), **options)


def untidy():
    """Files as real sets have them, each with the picture that it shows."""
    base = picture(150, 100)
    grey = base.convert("L")
    hidden = np.dstack([np.asarray(base), np.full((100, 150), 255, np.uint8)])
    hidden[:, :75, 3] = 0
    on_white = np.where(hidden[..., 3:] == 0, 255, hidden[..., :3]).astype(np.uint8)
    files = {
        "plain": encoded(base),
        "grey": encoded(grey),
        "cmyk": encoded(base.convert("CMYK")),
        "progressive": encoded(base, progressive=True),
        "restarts": encoded(base, restart_marker_rows=1),
        "trailing bytes": encoded(base) + bytes(7),
        **{f"orientation {number}": turned(base, number) for number in range(1, 9)},
        "png": encoded(base, "PNG"),
        "palette": encoded(base.quantize(64), "GIF"),
        "one bit": encoded(base.convert("1"), "PNG"),
        "webp": encoded(base, "WEBP"),
        **{
            f"several {kind}": encoded(base, kind, save_all=True, append_images=[picture(150, 100, 1)])
            for kind in ("MPO", "GIF", "WEBP")
        },
        "a line": encoded(picture(900, 1)),
    }
    return {name: (file, shown(file)) for name, file in files.items()} | {
        "unreadable metadata": (encoded(base, "PNG", exif=b"Exif\0\0not a table"), base),
        "grey and transparent": (
            encoded(Image.fromarray(hidden[..., 2:]), "PNG"),
            Image.fromarray(on_white[..., [2, 2, 2]]),
        ),
        "transparent palette": (
            encoded(Image.new("P", (9, 9)), "PNG", transparency=0),
            Image.new("RGB", (9, 9), "white"),
        ),
        **{f"turned {kind}": (turned(base, 6, kind), base.transpose(Image.ROTATE_270)) for kind in ("PNG", "TIFF")},
        "transparent": (encoded(Image.fromarray(hidden), "PNG"), Image.fromarray(on_white)),
        "16 bits": (encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"), grey.convert("RGB")),
    }
