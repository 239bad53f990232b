"""What the dashboard says of requests that have really passed through a router."""

import httpx
import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_header
from tests.support.browser import browser_of, page_in, rows
from tests.support.showcase import showcase

HOSTILE = '<img src=x onerror="throw 1"> `a` &amp; #%?'
TENANTS = {"chat": {"keys": "chat", "class": "interactive"}, "jobs": {"keys": "jobs", "class": "batch"}}
COUNTED = {"requests": 1, "ttft_s": 0.4, "preemptions": 2, "recomputed_tokens": 1500}
SUMMARY = Summary(90, 0, 7, queue_s=0.1, prefill_s=0.3, decode_s=0.15, token_gap_s=0.025, preemptions=2, counts=COUNTED)


@pytest.fixture(scope="module")
def browser():
    with browser_of("chromium") as browser:
        yield browser


@pytest.fixture
def fleet(redis_server):
    with showcase(redis_server.url, ["a", "b"], tenants=TENANTS, admin_key="admin") as fleet:
        answer_with(fleet, served)
        yield fleet


@pytest.fixture
def page(browser, fleet):
    with page_in(browser, fleet.url, viewport={"width": 1280, "height": 800}) as page:
        page.locator("#key").fill("admin")
        page.keyboard.press("Enter")
        yield page


async def served(request):
    return JSONResponse({}, headers={SUMMARY_HEADER: as_header(SUMMARY)})


def answer_with(fleet, answer):
    for pod in fleet.pods:
        pod.answer = answer


def ask(fleet, key, request_id, **fields):
    headers = {"authorization": f"Bearer {key}", "x-request-id": request_id}
    httpx.post(f"{fleet.url}/v1/completions", json={"prompt": "a"} | fields, headers=headers, trust_env=False)


def test_each_tenants_class_has_its_times_and_a_clients_text_stays_text(fleet, page):
    ask(fleet, "chat", "first")
    ask(fleet, "jobs", HOSTILE, user=HOSTILE)
    expect(page.locator("#service")).to_contain_text("3,000 tokens were computed again")
    columns = ("Tenant", "Class", "Requests", "Errors", "First token, P90", "Between tokens, P90", "Preemptions")
    assert [[row[title] for title in columns] for row in rows(page, "service")] == [
        ["chat", "interactive", "1", "0", "485 ms", "29 ms", "2"],
        ["jobs", "batch", "1", "0", "485 ms", "29 ms", "2"],
    ]
    expect(page.locator("#recent")).to_contain_text("jobs")
    last = rows(page, "recent")[0]
    columns = ("Request", "User", "Class", "First token", "Between tokens", "Preemptions")
    assert [last[title] for title in columns] == [HOSTILE, HOSTILE, "batch", "400 ms", "25 ms", "2"]
    assert page.locator("main img").count() == 0
