"""What the dashboard says of requests that have really passed through a router."""

import asyncio
import threading

import httpx
import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from cluster.protocol.summary import SUMMARY_HEADER, Summary, as_header
from tests.support.browser import PHONE, browser_of, page_in, rows
from tests.support.showcase import showcase

HOSTILE = '<img src=x onerror="throw 1"> `a` &amp; #%?'
LONG_ID = "ad46ba19-318d-49d5-8141-0c5e7f3b9a62"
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


def test_explain_looks_in_the_chosen_tenants_cache_and_says_so(fleet, page):
    page.locator("#body").fill('{"prompt": "a"}')
    page.locator("#explain button").click()
    expect(page.locator("#explanation")).to_contain_text("This looks in the default tenant's cache.")
    page.get_by_label("Tenant").select_option("jobs")
    ask(fleet, "chat", "a-refresh")
    expect(page.locator("#recent")).to_contain_text("a-refresh")
    page.locator("#explain button").click()
    expect(page.locator("#explanation")).to_contain_text("This looks in the cache of the tenant jobs.")


@pytest.mark.parametrize("width", [1280, PHONE["width"]])
def test_failed_requests_are_counted_and_listed_with_their_time_and_cause_in_view(fleet, page, width):
    async def refuse(request):
        return JSONResponse({"error": {"message": "a secret", "param": "top_p"}}, 400)

    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("#failures .figure")).to_have_text("0")
    answer_with(fleet, refuse)
    for number in range(6):
        ask(fleet, "chat", f"{number}-{LONG_ID}")
    answer_with(fleet, served)
    ask(fleet, "chat", "good")
    expect(page.locator("#problems")).to_contain_text("6 of the last 9 requests failed")
    expect(page.locator("#problem-count .figure")).to_have_text("1")
    expect(page.locator("#failures")).to_contain_text("6 invalid")
    page.locator("#failures a").click()
    expect(page.locator("#errors")).to_be_checked()
    expect(page.locator("#recent tbody tr")).to_have_count(6)
    for row in rows(page, "recent"):
        assert row["Error"] == "The engine refused the request's top_p." and row["Total"].endswith("s")
    expect(page.locator("#recent .text").first).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.locator("#errors").uncheck()
    expect(page.locator("#recent")).to_contain_text("good")


def test_the_search_finds_a_running_request_by_the_start_that_the_list_shows(fleet, page):
    may_answer = threading.Event()

    async def slow(request):
        await asyncio.to_thread(may_answer.wait, 60)
        return await served(request)

    answer_with(fleet, slow)
    asking = threading.Thread(target=ask, args=(fleet, "chat", LONG_ID))
    asking.start()
    page.locator("#request").fill(f"{LONG_ID[:12]}\N{HORIZONTAL ELLIPSIS}")
    expect(page.locator("#recent .pill")).to_have_text("running")
    may_answer.set()
    asking.join()
    expect(page.locator("#recent .pill")).to_have_count(0)
    assert [(row["Request"], row["Status"]) for row in rows(page, "recent")] == [(LONG_ID, "200")]


def test_advice_names_a_tenant_and_leads_to_its_request(fleet, page):
    summary = Summary(9000, 0, 1, counts={"requests": 1, "computed": {"evicted": 9000}})

    async def evicted(request):
        return JSONResponse({}, headers={SUMMARY_HEADER: as_header(summary)})

    answer_with(fleet, evicted)
    ask(fleet, "jobs", HOSTILE)
    expect(page.locator("#advice")).to_contain_text("Tenants that lost the most tokens: jobs (9,000)")
    expect(page.locator("#advice")).to_contain_text(f"The request {HOSTILE} of jobs lost 9,000.")
    page.locator("#advice a").click()
    expect(page.locator("#recent tbody tr")).to_have_count(1)
    expect(page.locator("#request")).to_have_value(HOSTILE)
