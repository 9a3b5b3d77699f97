"""The operator's page, in the machine's own Chromium or Chrome."""

import shutil

import pytest

from tests.runtime.station.line import BAD, GOOD

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")


@pytest.fixture
def page():
    playwright.expect.set_options(timeout=90_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])
        yield browser.new_page(viewport={"width": 1920, "height": 1080})
        browser.close()


def test_the_page_follows_the_station_and_never_stays_green_without_it(start, page):
    station, errors, requests = start("--part-seconds", 600), [], []
    expect, outcome, home = playwright.expect, page.locator("#outcome"), f"http://127.0.0.1:{station.port}/"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(home)
    expect(outcome).to_have_text("No part yet")

    markup = "<img src=x onerror=alert(1)><b>" + "W" * 150
    station.judge(BAD, part="A17")
    station.judge(BAD, part=markup)
    expect(page.locator("#part")).to_have_text(markup)
    expect(outcome).to_have_text("fail")
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 512)
    expect(page.locator("li b")).to_have_text([f"fail{markup}", "failA17"])
    expect(page.locator("#why")).to_have_text("pit")
    expect(page.locator("li small").last).to_contain_text("· pit")
    expect(page.locator("li img").last).to_have_js_property("naturalWidth", 512)
    assert outcome.bounding_box()["height"] > 120  # over 3 cm on a 24-inch screen
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.fill("#search", "a17")
    expect(page.locator("li b")).to_have_text(["failA17"])

    station.judge(GOOD, part="A18")
    expect(outcome).to_have_text("pass")
    expect(page.locator("#totals b")).to_have_text(["3", "66.7%", "1", "2"])
    assert all(url.startswith((home, "data:")) for url in requests)

    # The same server under its other name is another site.
    foreign = page.context.browser.new_page()
    foreign.goto(f"http://localhost:{station.port}/v2/health/live")
    foreign.evaluate("url => fetch(url, {method: 'POST', body: 'x', mode: 'no-cors'})", f"{home}judge")
    assert len(station.rows()) == 3 and b'status="403"} 1' in station.get("/metrics")
    foreign.close()

    station.stop()
    expect(outcome).to_have_text("No contact")
    expect(page.locator("#picture")).to_be_hidden()
    assert errors == []
