"""The dashboard in real Chromium or Firefox. Neither can reach anything but loopback."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from cluster.launch.processes import free_port
from tests.support.programs import program

expect.set_options(timeout=30_000)
DESKTOP, PHONE = {"width": 1320, "height": 900}, {"width": 390, "height": 844}


@contextmanager
def browser_of(kind):
    with sync_playwright() as playwright:
        if kind == "chromium":
            browser = playwright.chromium.launch(
                executable_path=program("chromium", "chromium", "google-chrome"),
                args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            )
        else:
            # Firefox sends all but loopback to its proxy, and nothing listens there.
            proxy = {"type": 1, "socks": "127.0.0.1", "socks_port": free_port(), "failover_direct": False}
            preferences = {f"network.proxy.{name}": value for name, value in proxy.items()}
            browser = playwright.firefox.launch(
                channel="moz-firefox",  # the system's own build, over WebDriver BiDi
                executable_path=program("firefox-esr", "firefox-esr", "firefox"),
                firefox_user_prefs=preferences | {"network.proxy.allow_bypass": False, "network.dns.disabled": True},
            )
        yield browser
        browser.close()


@contextmanager
def page_in(browser, url, choice="", **options):
    """Fails if the page has an error, breaks its content policy, or asks another host for anything."""
    page, faults = browser.new_page(**{"viewport": DESKTOP} | options), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda message: "Content Security" in message.text.replace("-", " ") and faults.append(message.text)
    )
    page.on("request", lambda request: request.url.startswith(str(url)) or faults.append(request.url))
    try:
        page.goto(f"{url}/dashboard{choice}")
        yield page
    finally:
        page.close()
    assert faults == []


@contextmanager
def dashboard(url, choice="", **options):
    with browser_of("chromium") as browser, page_in(browser, url, choice, **options) as page:
        yield page


def rows(page, part, section="tbody"):
    """A table's text, as a dictionary for each row. A repeated heading gets a +."""
    expect(page.locator(f"#{part} {section}").first).to_be_visible()
    expect(page.locator("#span")).not_to_have_text("Loading…")
    lines = page.locator(f"#{part} table").first.evaluate(
        f"t => [...t.querySelectorAll('thead tr, {section} tr')].map(r => [...r.cells].map(c => c.textContent))"
    )
    titles = [title + "+" * lines[0][:place].count(title) for place, title in enumerate(lines[0])]
    return [dict(zip(titles, line, strict=True)) for line in lines[1:]]


def reasons_and_advice(url):
    with dashboard(url) as page:
        reasons = {row["Reason"]: int(row["Tokens"].replace(",", "")) for row in rows(page, "reasons")}
        return reasons, page.locator("#advice").inner_text()
