"""Makes pictures of the pages of a PDF or a TIFF. In Airflow's frame, a browser shows neither.

That is done in a process of its own, as the file may be built to crash or to hang its reader. That
process runs this file as a script, so the file imports nothing of ours.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

PAGED_TYPES: Final = ("application/pdf", "image/tiff")
MAX_PAGES: Final = 50
_LONGEST_SIDE: Final = 2000
_MAX_SECONDS: Final = 120


def pictures_of(data: bytes, media_type: str) -> tuple[list[bytes], int]:
    """The first pages as JPEG, and the number of all. There are none if it cannot be read."""
    with TemporaryDirectory(prefix="wf-pages-") as folder:
        Path(folder, "file").write_bytes(data)
        command = [sys.executable, "-P", __file__, folder, media_type]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_MAX_SECONDS, check=True)
        except subprocess.SubprocessError:
            return [], 0
        count = int(done.stdout)
        return [Path(folder, str(n)).read_bytes() for n in range(min(count, MAX_PAGES))], count


def _pages_of_pdf(path: Path) -> tuple[Iterator[Any], int]:
    import pypdfium2

    document = pypdfium2.PdfDocument(path)
    document.init_forms()
    pages = (page.render(_LONGEST_SIDE / max(page.get_size())).to_pil() for page in document)
    return pages, len(document)


def _pages_of_tiff(path: Path) -> tuple[Iterator[Any], int]:
    from PIL import Image, ImageSequence

    image = Image.open(path, formats=["TIFF"])
    return ImageSequence.Iterator(image), getattr(image, "n_frames", 1)


def _write_pictures(folder: Path, media_type: str) -> None:
    read = _pages_of_pdf if media_type == PAGED_TYPES[0] else _pages_of_tiff
    pages, count = read(folder / "file")
    for number, page in zip(range(MAX_PAGES), pages, strict=False):
        picture = page.convert("RGB")
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(folder / str(number), "JPEG", quality=80)
    sys.stdout.write(str(count))


if __name__ == "__main__":
    _write_pictures(Path(sys.argv[1]), sys.argv[2])
