"""The dashboard in real Chromium. It can reach nothing but loopback."""

import os
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

expect.set_options(timeout=30_000)


@contextmanager
def dashboard(url, **options):
    """Fails if the page has an error, breaks its content policy, or asks another host for anything."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium", "chromium", "google-chrome"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page, faults = browser.new_page(**{"viewport": {"width": 1320, "height": 900}} | options), []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(str(url)) or faults.append(request.url))
        page.goto(f"{url}/dashboard")
        yield page
        browser.close()
    assert faults == []


def rows(page, part):
    """A table's text, as a dictionary for each row. A repeated heading gets a +."""
    expect(page.locator(f"#{part} tbody").first).to_be_visible()
    lines = page.locator(f"#{part} table").first.evaluate(
        "t => [...t.rows].map(r => [...r.cells].map(c => c.textContent))"
    )
    titles = [title + "+" * lines[0][:place].count(title) for place, title in enumerate(lines[0])]
    return [dict(zip(titles, line, strict=True)) for line in lines[1:]]


def reasons_and_advice(url):
    with dashboard(url) as page:
        reasons = {row["Reason"]: int(row["Tokens"].replace(",", "")) for row in rows(page, "reasons")}
        if folder := os.environ.get("SCREENSHOTS"):  # the README's comes from here
            page.screenshot(path=f"{folder}/{time.time():.0f}.png", full_page=True)
        return reasons, page.locator("#advice").inner_text()
