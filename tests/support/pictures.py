"""Small documents for tests."""

import io

from PIL import Image, ImageDraw


def document(text, kind="PNG", pages=1):
    images = [Image.new("RGB", (620, 877), "white") for _ in range(pages)]
    for number, image in enumerate(images, 1):
        lines = f"{text}\n\nPage {number} of {pages}"
        ImageDraw.Draw(image).text((50, 60), lines, "black", font_size=32)
    more = {"save_all": True, "append_images": images[1:]} if pages > 1 else {}
    images[0].save(data := io.BytesIO(), kind, **more)
    return data.getvalue()
