"""The server's chat page, in Chromium."""

import json
import re
import shutil

import pytest
from chats import turns
from serving import Server, until

playwright = pytest.importorskip("playwright.sync_api")
if not shutil.which("chromium"):
    pytest.skip("install chromium to test the chat page", allow_module_level=True)
expect = playwright.expect
expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror='document.title=1'><b>bold</b> &amp;"


@pytest.fixture(scope="module")
def browser():
    loopback_only = [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=loopback_only)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def reply_to(page, text):
    send(page, text)
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".assistant").last.text_content()


def test_it_holds_a_chat_with_no_outside_file(page, chat_model):
    requests = []
    page.on("request", lambda request: requests.append(request))
    with Server(chat_model, temperature=0, max_new_tokens=20) as server:
        page.goto(server.url)
        expect(page.locator("h1")).to_have_text("tiny")
        first, second = reply_to(page, "the cat"), reply_to(page, "a 木")
        messages = turns("the cat", first, "a 木")
        assert requests[-1].post_data_json["messages"] == messages
        answer = server.ask("/v1/chat/completions", {"messages": messages})
        assert second == answer["choices"][0]["message"]["content"]
        expect(page.locator(".speed").last).to_have_text(re.compile(r"^20 tokens, [\d.]+ tokens/s"))
        page.get_by_text("New chat").click()
        reply_to(page, "then")
        assert requests[-1].post_data_json["messages"] == turns("then")
    assert all(request.url.startswith(server.url) for request in requests)


def test_it_streams_until_it_is_stopped(page, chat_model):
    with Server(chat_model, ignore_eos=True) as server:
        page.goto(server.url)
        send(page, "the cat")
        expect(page.locator(".speed")).to_contain_text("tokens/s")
        assert server.metrics()["running_sequences"] == 1
        page.get_by_role("button", name="Stop").click()
        until(server.is_idle)
        expect(page.locator("#send")).to_have_text("Send")
        assert page.locator(".assistant").text_content() and not page.inner_text("#error")


def test_text_stays_text(page, chat_model):
    def say_markup(route):  # No small model can be trusted to.
        pieces = [MARKUP[:9], MARKUP[9:]]
        events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
        route.fulfill(body="".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    page.route("**/chat/completions", say_markup)
    with Server(chat_model, served_model_name=MARKUP) as server:
        page.goto(server.url)
        assert reply_to(page, MARKUP) == MARKUP
        assert page.inner_text("h1") == page.inner_text(".user") == MARKUP
        assert page.locator("img, b").count() == 0


MARKDOWN = """# A *title*
Some **bold `<b>`** text, a snake_case_name, [a link](https://example.org/a)
and [a trap](javascript:alert(1)) ![a picture](https://example.org/p.png)

2. Two
   - inner
3. Three

| A | B |
|---|---|
| 1 | `2` |

```html
<script>document.title = 1</script> **as is**
```"""


def test_it_shows_markdown_folds_reasoning_copies_and_retries(page, chat_model):
    asked = []

    def say(route):
        asked.append(route.request.post_data_json["messages"])
        deltas = [{"reasoning_content": MARKUP}, *({"content": c} for c in MARKDOWN)]
        events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
        route.fulfill(body="".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    def copied(button):
        button.click()
        return page.evaluate("navigator.clipboard.readText()")

    page.route("**/chat/completions", say)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with Server(chat_model) as server:
        page.goto(server.url)
        reply_to(page, "one")
        code = "<script>document.title = 1</script> **as is**"
        shown = {"h2 em": "title", "strong code": "<b>", "ol ul li": "inner", "td code": "2"}
        for selector, text in (shown | {"pre": code}).items():
            assert page.inner_text(f".assistant {selector}") == text
        assert "snake_case_name" in page.inner_text(".assistant")
        links = [link.get_attribute("href") for link in page.locator("main a").all()]
        assert links == ["https://example.org/a", "https://example.org/p.png"]
        assert page.locator("main :is(img, b, script)").count() == 0
        expect(page.locator(".reasoning p")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        assert page.inner_text(".reasoning p") == MARKUP
        assert copied(page.locator("figure .copy")) == code
        assert copied(page.locator("footer .copy")) == MARKDOWN
        reply_to(page, "two")
        page.get_by_role("button", name="Retry").click()
        until(lambda: page.inner_text("#send") == "Send" and len(asked) == 3)
        assert asked[1] == asked[2] == turns("one", MARKDOWN, "two")
        assert page.locator(".assistant").count() == 2


def test_it_asks_for_a_key_and_continues_text_without_a_template(page, chat_model):
    shutil.copytree(chat_model, "base", ignore=shutil.ignore_patterns("*.jinja"))
    with Server("base", api_key="right", temperature=0, context=64) as server:
        page.goto(server.url)
        send(page, "the cat")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.get_by_label("Message")).to_have_value("the cat")
        page.get_by_label("API key").fill("right")
        body, key = {"prompt": "the cat", "max_tokens": 32}, {"Authorization": "Bearer right"}
        expected = server.ask("/v1/completions", body, headers=key)["choices"][0]["text"]
        assert reply_to(page, "the cat") == expected
