"""The server's page, in a real browser at a phone's width."""

import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE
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


def say(page, message, status="seed"):
    """By keyboard alone."""
    page.focus("#message")
    page.keyboard.type(message)
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text(re.compile(status), timeout=30_000)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    return page.locator("#turns li").all_text_contents()


def chatting(length):
    model = model_of(length=length)
    return replace(model, tokenizer=model.tokenizer.with_info(chat_template=DEFAULT_TEMPLATE))


def test_a_chat_of_two_turns_and_then_a_stopped_answer(page):
    model = chatting(256)
    options = {"seed": 2, "top_p": 0.9, "max_tokens": 12}
    with served(model) as server:
        page.goto(server.url)
        expect(page.locator("#template")).to_be_hidden()
        for name, value in (options | {"system": "Be brief.", "steps": 6}).items():
            page.fill(f"#{name}", str(value))
        page.evaluate(
            """window.shown = 0;
            new MutationObserver(() => window.shown += Boolean(document.querySelector("#turns .new")))
                .observe(document.getElementById("turns"), {childList: true, subtree: true})"""
        )
        messages = [{"role": "system", "content": "Be brief."}]
        for asked in ("<b>Hi</b>", "And?"):
            messages.append({"role": "user", "content": asked})
            reply = server.client.chat.completions.create(
                model="small", messages=messages, extra_body={"steps": 6}, **options
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            assert say(page, asked) == [message["content"] for message in messages[1:]]
        assert messages[2]["content"] not in ("", messages[4]["content"])
        assert page.evaluate("[window.shown > 2, document.querySelectorAll('#turns b').length]") == [True, 0]

        with held(model) as gate:
            say(page, "More", "waiting")
            server.wait_for(1, 0)
            page.keyboard.press("Escape")
            expect(page.locator("#status")).to_have_text("stopped")
            server.wait_for(0, 0)
            gate.set()
        expect(page.locator("#turns li").last).to_have_attribute("data-who", "model, stopped")
        expect(page.locator("#stop")).to_be_disabled()
        assert len(say(page, "Again")) == 8
        page.click("#clear")
        assert say(page, "<b>Hi</b>") == [message["content"] for message in messages[1:3]]


def test_a_long_chat_forgets_its_oldest_turns_and_a_refused_message_is_kept(page):
    with served(chatting(64)) as server:
        page.goto(server.url)
        page.fill("#steps", "2")
        page.fill("#max_tokens", "8")
        say(page, "a" * 20)
        assert len(say(page, "b" * 20)) == 4
        expect(page.locator("#turns .forgotten")).to_have_count(2)
        assert len(say(page, "c" * 70, "hold at most 63")) == 4
        assert page.input_value("#message") == "c" * 70
        page.check("[value=fill]")
        assert fill(page, "seed", template="a___b").startswith("a")
