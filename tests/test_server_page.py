"""The server's page, in a real browser at a phone's width."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from did_megatron.generation.pretrained import Model
from small_servers import held, model_of, reciter, served

PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs Chromium")


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=PROGRAM).new_page(viewport={"width": 320, "height": 640})


def fill(page, status, **fields):
    for name, value in fields.items():
        page.fill(f"#{name}", str(value))
    page.click("button")
    expect(page.locator("#status")).to_contain_text(re.compile(status), timeout=30_000)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    return page.text_content("#output")


def test_it_fills_blanks_and_keeps_markup_as_text(page):
    model, name, template = model_of(), "<i>" + "long" * 20, "<script>x=1</script>___<b>"
    fetched, problems = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", problems.append)
    with served(model, name=name) as server:
        page.goto(server.url)
        assert page.text_content("#model") == name
        shown = fill(page, "seed 2$", template=template, seed=2, steps=3)
    assert shown == Model(model).infill(template, seed=2, steps=3, top_p=0.9)[0].text != template.replace("___", "")
    assert "".join(page.locator("#output .given").all_text_contents()) == template.replace("___", "")
    assert page.evaluate("[window.x, document.querySelectorAll('#output :not(span), i').length]") == [None, 0]
    assert not problems and all(url.startswith(server.url) for url in fetched)


def test_it_takes_lengths_and_bans(page):
    model = model_of()
    with served(model) as server:
        page.goto(server.url)
        shown = fill(page, "seed 2$", template="a___b___", seed=2, steps=3, lengths="3,1-4", ban="e t")
        fill(page, "one entry for each blank", lengths="3")
    assert shown == Model(model).infill("a___b___", seed=2, steps=3, top_p=0.9, lengths="3,1-4", ban=["e", "t"])[0].text


@pytest.mark.slow
def test_the_seed_that_it_shows_gives_the_text_that_it_shows(page):
    model = model_of(kind="uncased")
    with served(model) as server:
        page.goto(server.url)
        for typed in ("", 2**53 + 1):
            shown = fill(page, rf"seed {typed or '[0-9]+'}$", template="The ___ ran", seed=typed, steps=3)
            seed = int(page.text_content("#status").split()[-1])
            assert shown == Model(model).infill("The ___ ran", seed=seed, steps=3, top_p=0.9)[0].text


@pytest.mark.slow
def test_its_example_suits_a_causal_model_and_a_cut_text_is_not_done(page, monkeypatch):
    with served(reciter(monkeypatch, "end.")) as server:
        page.goto(server.url)
        assert fill(page, "^done: 4 tokens") == "The end."
        assert fill(page, "^cut short", template="." * 61 + "___") == "." * 61 + "en"


@pytest.mark.slow
def test_it_says_what_is_wrong_with_the_key_or_the_server(page):
    model = model_of()
    with served(model, "a key") as server:
        page.goto(server.url)
        assert "small" not in page.text_content("#model")
        fill(page, "needs its API key")
        for key in ("other", "ключ"):
            fill(page, "^The API key is wrong", key=key)
        fill(page, "seed", key="a key", steps=1)
        assert page.text_content("#model") == "small"
        with held(model):
            fill(page, "waiting")
            server.wait_for(1, 0)
            for connection in list(server.uvicorn.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
            expect(page.locator("#status.error")).to_contain_text("The server stopped before")
    fill(page, "cannot be reached")
