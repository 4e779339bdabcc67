"""Files in front of reviewers, in a real browser inside Airflow's UI."""

import io
import wave

import fsspec
from playwright.sync_api import expect

from dev.private_airflow import wait_for
from tests.provider.local.test_queue import wait_until_answered
from tests.support.browsing import Visitor
from tests.support.live import Run
from tests.support.pictures import document

IS_DRAWN = "each => each.complete && each.naturalWidth > 0"


def wait_until_drawn(picture):
    wait_for(lambda: picture.evaluate(IS_DRAWN), "a picture", 20)


def test_a_reviewer_corrects_drafts_beside_an_image_and_a_pdf(airflow, browser):
    run = Run(airflow, "scanned_invoices").reach("deferred", "invoices")
    run.questions(3, task="invoices")
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run, "invoices")
        wait_until_drawn(tab.get_by_role("img").and_(tab.locator(".sheet img")).first)
        visitor.examine("files-in-list")
        visitor.follow(tab.get_by_role("link", name="Review one by one"))
        for left in (2, 1, 0):
            name = tab.locator("#shown figcaption a").inner_text()
            wait_until_drawn(picture := tab.locator("#shown img").first)
            if name == "2042.pdf":
                expect(tab.locator("#shown img")).to_have_count(3)
                tab.get_by_label("Total", exact=True).fill("1760.50")
                visitor.examine("queue-pdf")
            elif name == "2043.jpg":
                width = picture.bounding_box()["width"]
                tab.get_by_label("Total", exact=True).fill("73.15")
                visitor.examine("queue-image")
                tab.get_by_role("button", name="Zoom into").click()
                assert picture.bounding_box()["width"] > 1.4 * width
            visitor.page.wait_for_timeout(2000)
            tab.locator("#kind").focus()
            # The next picture is there as soon as the key is pressed.
            is_ready = visitor.own_page.evaluate(
                f"""() => {{ document.dispatchEvent(new KeyboardEvent("keydown", {{ key: "1" }}));
                    return ({IS_DRAWN})(document.querySelector("#shown img")); }}"""
            )
            assert is_ready or not left
        visitor.page.wait_for_timeout(6000)
        totals = [each["total"] for each in run.succeed().output("invoices")["invoices"]]
        assert totals == ["118.40", "1760.50", "73.15"]

        visitor.follow(visitor.open_tab(run, "invoices").get_by_role("link", name="Items"))
        visitor.follow(tab.get_by_role("link", name="2042.pdf").first)
        wait_until_drawn(tab.locator(".item-files img").first)
        visitor.examine("item-files")


def recording():
    with wave.open(data := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    return data.getvalue()


def test_files_on_s3_play_download_and_run_no_script(airflow, browser, s3):
    script = "<script>alert(document.domain)</script>"
    outside = "<image href='http://localhost:9/a.png' width='9' height='9'/>"
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 9 9'>{script}{outside}</svg>"
    contents = {
        "a.wav": recording(),
        "b.svg": svg.encode(),
        "c.html": script.encode(),
        "d.png": script.encode(),
        "e.pdf": script.encode(),
        "f.tif": document("A fax", "TIFF", 2),
    }
    files = fsspec.filesystem("s3", endpoint_url=s3, key="test", secret="test")
    files.pipe({f"runs/shown/{name}": data for name, data in contents.items()})
    run = Run(airflow, "showing_files", folder="s3://moto@runs/shown").reach("deferred")
    run.questions(6)
    with Visitor(browser, airflow) as visitor:
        queue = visitor.open_queue(run)
        with visitor.page.context.expect_page() as opened:
            queue.get_by_role("link", name="http://127.0.0.1:9/terms?a=1", exact=True).click()
        opened.value.close()
        expect(queue.locator("#shown .web")).to_have_count(1)
        for left in reversed(range(6)):
            link = queue.locator("#shown figcaption a")
            name = link.inner_text()
            if name == "a.wav":
                wait_for(
                    lambda: queue.locator("audio").evaluate("a => a.duration") == 2, "audio", 20
                )
                visitor.examine("queue-audio")
            elif name in ("b.svg", "f.tif"):
                wait_until_drawn(queue.locator("#shown img").first)
            elif name != "c.html":
                expect(queue.locator("#shown")).to_contain_text("cannot be shown here")
            with visitor.page.expect_download() as download:
                link.click()
            assert download.value.suggested_filename == name
            assert download.value.path().read_bytes() == contents[name]
            with visitor.page.expect_download():  # Its address alone opens no page either.
                visitor.page.evaluate("url => location.assign(url)", link.get_attribute("href"))
            queue.locator("#kind").focus()
            visitor.press("1")
            expect(queue.locator("#counts")).to_contain_text(f"{left} open")
        wait_until_answered(visitor, run)
    assert run.succeed().output()["value"] == list(contents)
