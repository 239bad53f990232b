import json
import signal

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, browser_of, page_in, rows
from tests.support.showcase import showcase

HOSTILE = ['<img src=x onerror="throw 1">', "a&amp;b </td> #%?"]
MODEL = "<script>throw 2</script>"
FLEET = [f"pod-{number:02}a1b2" for number in range(64)]


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.long)])
def browser(request):
    with browser_of(request.param) as browser:
        yield browser


def number(text):
    return int(text.replace(",", ""))


@pytest.mark.parametrize("names", [HOSTILE, [f"pod-{number:03}" for number in range(200)]], ids=["hostile", "200"])
def test_the_dashboard_gives_each_pods_figures_and_names_stay_text(browser, redis_server, names):
    with showcase(redis_server.url, names, [MODEL]) as fleet, page_in(browser, fleet.url) as page:
        shown = {row["Pod"]: row for row in rows(page, "pods")}
        assert shown.keys() == set(names)
        for pod in fleet.status["pods"]:
            row = shown[pod["id"]]
            assert (row["Model"], row["Device"], row["State"]) == (MODEL, pod["device"], "ready")
            for tier, rate, counts in (
                ("hbm", "HBM hit rate", "hit/query"),
                ("external", "External hit rate", "hit/query+"),
            ):
                hit, query = pod[tier].values()
                assert (row[rate], row[counts]) == (f"{hit / query:.2%}", f"{hit}/{query}")
        assert page.locator("main img, main script").count() == 0
        page.locator("#pods").get_by_role("link", name=names[1]).click()
        expect(page.locator("#heading h1")).to_have_text(f"{names[1]} ready")
        assert rows(page, "cache")[0]["Kind"] == "Full attention"
        assert {row["Pod"] for row in rows(page, "recent")} == {names[1]}


def test_the_dashboard_works_by_keyboard_and_keeps_the_focus_through_a_refresh(browser, redis_server):
    with showcase(redis_server.url, ["a", "b"], admin_key="admin") as fleet, page_in(browser, fleet.url) as page:

        def tab_to(selector):
            for _ in range(50):
                page.keyboard.press("Tab")
                if page.locator(f"{selector}:focus").count():
                    return
            raise AssertionError(f"Tab does not reach {selector}")

        for key, then in (("wrong", "#login-note:has-text('not the admin key')"), ("admin", "#pods tbody")):
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator(then)).to_be_visible()
        tab_to("[data-sort=Pod]")
        page.keyboard.press("Enter")
        assert [row["Pod"] for row in rows(page, "pods")] == ["b", "a"]
        tab_to("#pods a")
        fleet.pods[1].publisher.engine.cached_share = 0.25
        fleet.pods[1].publisher.engine.peer_tokens_per_s = 123_456.7
        fleet.pods[1].hold("more")
        expect(page.locator("#pods tbody tr").first).to_contain_text("25%")
        page.keyboard.press("Enter")
        expect(page.locator("#heading h1")).to_be_focused()
        expect(page.locator("#cache")).to_contain_text("Restores, in tokens/s: 123,457 from other pods")
        tab_to("#body")
        page.keyboard.insert_text(json.dumps({"prompt": "a prefix that only b holds, and more"}))
        tab_to("#explain button")
        page.keyboard.press("Enter")
        expect(page.locator("#explanation")).to_contain_text("It would go to b (prefix), with 24 of 36 tokens hit.")


def test_the_dashboards_window_leaves_out_what_came_before_it(browser, redis_server):
    with showcase(redis_server.url, ["a"]) as fleet, page_in(browser, fleet.url) as page:
        expect(page.locator("#saved")).to_contain_text("over 29 requests")
        assert page.locator("#charts rect.hbm").count() > 50
        page.get_by_text("1 min", exact=True).click()
        expect(page.locator("#reasons")).to_contain_text("No prompt in this window")
        assert rows(page, "pods")[0]["hit/query"] == "0/0"
        page.get_by_text("15 min").click()
        expect(page.locator("#saved")).to_contain_text("over 7 requests")


def test_the_dashboard_says_when_it_is_empty_starting_degraded_or_disconnected(browser, redis_server):
    with showcase(redis_server.url, []) as fleet, page_in(browser, fleet.url) as page:
        expect(page.locator("#state")).to_have_text("starting")
        page.locator("#theme").click()
        for text in ("No pod has started yet", "0 of 1 pods are ready", "No request yet", "Nothing in the last hour"):
            expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("body")).to_have_css("background-color", "rgb(21, 20, 19)")
        page.locator("#theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(246, 244, 240)")
        redis_server.send_signal(signal.SIGSTOP)
        expect(page.locator("#state")).to_have_text("degraded")
        expect(page.locator("#problems")).to_contain_text("Redis is away")
        redis_server.send_signal(signal.SIGCONT)
        fleet.stop()
        expect(page.locator("#state")).to_have_text("disconnected")
        expect(page.locator("#banner")).to_contain_text("These figures are from")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_64_pods_of_two_models_show_their_hit_rates_and_keep_the_readers_choice(browser, redis_server, viewport):
    with (
        showcase(redis_server.url, FLEET, ["chat", "code"]) as fleet,
        page_in(browser, fleet.url, viewport=viewport) as page,
    ):
        rates = {pod["id"]: f"{pod['cached_tokens'] / pod['prompt_tokens']:.2%}" for pod in fleet.status["pods"]}
        assert {row["Pod"]: row["Hit rate"] for row in rows(page, "pods")} == rates
        assert {(row["Served"], row["In flight"]) for row in rows(page, "pods")} == {("29", "0")}
        assert [(row["Model"], row["Requests"]) for row in rows(page, "usage")] == [("chat", "928"), ("code", "928")]
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        card = page.locator("#pods").bounding_box()
        for title in ("Hit rate", "HBM hit rate", "External hit rate"):
            box = page.locator(f'[data-sort="{title}"]').bounding_box()
            assert card["x"] <= box["x"] and box["x"] + box["width"] <= card["x"] + card["width"] <= viewport["width"]

        page.get_by_text("1 hour", exact=True).click()
        page.locator("#filter").fill("code")
        for _ in range(2):
            page.locator('[data-sort="Hit rate"]').click()
        order = [row["Pod"] for row in rows(page, "pods")]
        assert sorted(order) == FLEET[1::2] and rates[order[0]] > rates[order[-1]]

        def is_as_chosen(page):
            expect(page.locator("#filter")).to_be_visible()
            expect(page.locator("#filter")).to_have_value("code")
            expect(page.locator('#window [value="3600"]')).to_be_checked()
            assert [row["Pod"] for row in rows(page, "pods")] == order

        page.reload()
        is_as_chosen(page)
        page.locator("#pods a").first.click()
        expect(page.locator("#heading h1")).to_contain_text(order[0])
        page.evaluate("history.back()")
        is_as_chosen(page)
        with page_in(browser, fleet.url, page.evaluate("location.hash"), viewport=viewport) as shared:
            is_as_chosen(shared)


def test_a_dead_pod_keeps_its_own_figures_and_the_rows_add_up(browser, redis_server):
    with showcase(redis_server.url, ["a", "b"], gone=["dead"]) as fleet, page_in(browser, fleet.url) as page:
        for window, requests in (("All time", 29), ("15 min", 7)):
            page.get_by_text(window, exact=True).click()
            expect(page.locator("#saved")).to_contain_text(f"over {3 * requests} requests")
            *lines, total = rows(page, "pods") + rows(page, "pods", "tfoot")
            assert [(row["Pod"], number(row["Served"])) for row in lines] == [
                (name, requests) for name in ("a", "b", "Gone pods")
            ]
            hits = [int(row["hit/query"].partition("/")[0]) for row in (*lines, total)]
            assert sum(hits[:-1]) == hits[-1]
        assert rows(page, "events")[0]["Event"] == "Pod dead died (warmpod logs dead)"
        expect(page.locator("#events code")).to_have_text("warmpod logs dead")
        page.locator("#events a").click()
        expect(page.locator("#heading")).to_contain_text("This pod is gone")
        expect(page.locator("#saved")).to_contain_text("over 7 requests")
        assert page.locator("#charts rect.hbm").count() == 2 * 7
        assert [row["Request"] for row in rows(page, "recent")] == ["to-dead"]
        page.get_by_text("1 min", exact=True).click()
        expect(page.locator("#saved")).to_contain_text("over 0 requests")
        expect(page.locator("#charts")).to_contain_text("Nothing in the last 1 min")
        expect(page.locator("#recent")).to_have_text("No request in this window.")
        page.locator("#request").fill("to-b")
        expect(page.locator("#recent tbody")).to_contain_text("to-b")
        page.evaluate("location.hash = 'pod=never'")
        expect(page.locator("#span")).to_have_text("Unavailable: the cluster has no record of this pod.")


def test_figures_that_cannot_be_had_are_marked_and_none_stands_in_for_them(browser, redis_server):
    with showcase(redis_server.url, ["a"]) as fleet, page_in(browser, fleet.url, "#window=900") as page:
        expect(page.locator("#saved")).to_contain_text("over 7 requests")
        redis_server.send_signal(signal.SIGSTOP)
        for part in ("span", "recent", "charts", "reasons", "advice", "usage", "events"):
            expect(page.locator(f"#{part}")).to_contain_text("Unavailable while Redis is away.")
        assert rows(page, "pods")[0]["Hit rate"] == page.locator("#hit-rate .figure").inner_text() == "\N{EN DASH}"
        redis_server.send_signal(signal.SIGCONT)
        expect(page.locator("#saved")).to_contain_text("over 7 requests")
        fleet.stop()
        expect(page.locator("#banner")).to_contain_text("These figures are from")
        for change in (page.get_by_text("1 hour", exact=True), page.locator("#pods a")):
            change.click()
            expect(page.locator("#span")).to_have_text("Unavailable while the cluster does not answer.")
            expect(page.locator("#saved")).not_to_contain_text("requests")
            expect(page.locator("#banner")).not_to_contain_text("These figures")
        page.locator("#body").fill("{}")
        page.locator("#explain button").click()
        expect(page.locator("#explanation")).to_have_text("The cluster does not answer.")


def test_traffic_with_no_hit_is_not_called_nothing(browser, redis_server):
    with showcase(redis_server.url, ["a"], hits=False) as fleet, page_in(browser, fleet.url) as page:
        expect(page.locator("#charts")).to_contain_text("0% for every request")
        expect(page.locator("#charts")).not_to_contain_text("Nothing")


def test_the_view_key_opens_the_page_and_signing_out_closes_it(browser, redis_server):
    with (
        showcase(redis_server.url, ["a"], admin_key="admin", view_key="view") as fleet,
        page_in(browser, fleet.url) as page,
    ):
        page.locator("#key").fill("view")
        page.keyboard.press("Enter")
        page.locator("#body").fill('{"prompt": "a"}')
        page.locator("#explain button").click()
        expect(page.locator("#explanation")).to_have_text("Explaining a request needs the admin key.")
        page.get_by_text("Sign out").click()
        expect(page.locator("#state")).to_have_text("locked")
        assert page.evaluate("sessionStorage.length") == page.locator("#pods tbody").count() == 0


def test_the_count_of_pods_agrees_with_the_problems_and_a_starting_pod_shows_its_phase(browser, redis_server):
    with showcase(redis_server.url, ["a", "b"]) as fleet, page_in(browser, fleet.url) as page:
        expect(page.locator("#pod-count")).to_have_text("2 of 2 ready")
        publisher = fleet.pods[1].publisher
        publisher.info = replace(publisher.info, state="starting", phase="loading the model")
        expect(page.locator("#pod-count")).to_have_text("1 of 2 ready, 1 starting")
        expect(page.locator("#pods .phase")).to_have_text("loading the model")
        publisher.info = replace(publisher.info, state="gone")
        expect(page.locator("#pod-count")).to_have_text("1 of 2 ready")
        expect(page.locator("#problems")).to_contain_text("1 of 2 pods are ready")


def test_the_notice_of_stale_figures_stays_in_view(browser, redis_server):
    with showcase(redis_server.url, ["a"]) as fleet, page_in(browser, fleet.url) as page:
        page.locator("#body").scroll_into_view_if_needed()
        fleet.stop()
        expect(page.locator("#banner")).to_be_in_viewport(ratio=1)
        expect(page.locator("#state")).not_to_be_in_viewport()
