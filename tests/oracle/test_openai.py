"""The `openai` package as the server's client, and transformers for the right answers."""

import json
import math

import pytest
from chats import turns, write_records
from program import attempt, prose, row, shared
from serving import Server

openai = pytest.importorskip("openai")
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
CONTEXT = 160
PROMPT = "the café 木, and"


@pytest.fixture(scope="module")
def server(chat_model):
    with Server(chat_model, served_model_name="own/tiny", context=CONTEXT) as running:
        yield running


def client_of(server, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # Through no proxy.
    return openai.OpenAI(
        base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=direct
    )


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


@pytest.fixture(scope="module")
def complete(client):
    return lambda prompt=PROMPT, **keys: client.completions.create(
        model="own/tiny", prompt=prompt, **keys
    )


@pytest.fixture(scope="module")
def chat(client):
    return lambda **keys: client.chat.completions.create(model="own/tiny", **keys)


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return hf.AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def model(chat_model):
    return hf.AutoModelForCausalLM.from_pretrained(chat_model).requires_grad_(False)


def greedy(model, ids, count, **keys):
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **keys)
    return output[0, len(ids) :].tolist()


def logprobs_of(model, ids):
    """Row i is for the token after ids[i]."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def valid(answer):
    """The package checks nothing as it parses."""
    return type(answer).model_validate(answer.to_dict())


def test_models(client):
    (listed,) = client.models.list()
    assert valid(listed).id == "own/tiny" and listed.max_model_len == CONTEXT
    assert client.models.retrieve("own/tiny") == listed
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize("keys", [{}, {"repetition_penalty": 1.5}])
def test_a_completion(complete, model, tokenizer, keys):
    ids = tokenizer.encode(PROMPT)
    answer = valid(complete(temperature=0, extra_body=keys))
    (choice,) = answer.choices
    assert choice.text == tokenizer.decode(greedy(model, ids, 16, **keys))
    assert (choice.index, choice.finish_reason, choice.logprobs) == (0, "length", None)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), 16)
    assert usage.total_tokens == len(ids) + 16


def test_lists_of_prompts_and_of_ids(complete, tokenizer):
    prompts, keys = [PROMPT, "a dog"], {"n": 2, "seed": 1}
    alone = [choice.text for prompt in prompts for choice in complete(prompt, **keys).choices]
    assert len(set(alone)) == 4
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    for form in [prompts, ids]:
        answer = complete(form, **keys)
        assert [(c.index, c.text) for c in answer.choices] == list(enumerate(alone))
        assert answer.usage.prompt_tokens == len(ids[0] + ids[1])
    assert complete(ids[0], **keys).choices[0].text == alone[0]
    assert (
        len(
            {
                choice.text
                for _ in range(2)
                for choice in complete([PROMPT] * 2, max_tokens=50).choices
            }
        )
        == 4
    )


def test_echo_and_logprobs(complete, model, tokenizer):
    ids = tokenizer.encode(PROMPT)
    whole = ids + greedy(model, ids, 8)
    expected = logprobs_of(model, whole)
    (choice,) = complete(temperature=0, max_tokens=8, echo=True, logprobs=3).choices
    scores = choice.logprobs
    assert choice.text == tokenizer.decode(whole)
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    for i, token in enumerate(whole[1:], 1):
        assert scores.token_logprobs[i] == pytest.approx(expected[i - 1, token].item(), abs=1e-4)
        top = list(scores.top_logprobs[i].values())
        assert top[:3] == pytest.approx(expected[i - 1].topk(3).values.tolist(), abs=1e-4)
        assert scores.top_logprobs[i][scores.tokens[i]] == scores.token_logprobs[i]
    assert scores.text_offset == [
        a for a, _ in tokenizer(choice.text, return_offsets_mapping=True).offset_mapping
    ]
    assert "bytes:\\xc3" in scores.tokens
    (only,) = complete(max_tokens=0, echo=True, logprobs=0).choices
    assert only.text == PROMPT and only.logprobs.tokens == scores.tokens[: len(ids)]
    (rest,) = complete(temperature=0, max_tokens=8, logprobs=3).choices
    assert rest.logprobs.text_offset == scores.text_offset[len(ids) :]


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_is_the_whole_in_pieces(complete, seed):
    keys = {"prompt": [PROMPT, "a"], "n": 2, "seed": seed, "max_tokens": 60, "logprobs": 1}
    keys |= {"echo": seed % 2 == 0, "stop": ["t.\nt", ", th"], "temperature": 1.5}
    whole = complete(**keys)
    *chunks, last = complete(stream=True, stream_options={"include_usage": True}, **keys)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in chunks}) == 1 and all(c.usage is None for c in chunks)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        for name in ["tokens", "text_offset"]:
            joined = [item for part in parts for item in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_stop_string_is_cut_from_text_and_logprobs(chat):
    keys = {"messages": turns("a"), "seed": 2, "max_tokens": 40, "logprobs": True}
    (full,) = chat(**keys).choices
    stop = full.message.content[20:27]
    (cut,) = chat(stop=stop, **keys).choices
    text = full.message.content.partition(stop)[0]
    assert (cut.message.content, cut.finish_reason) == (text, "stop")
    pieces = [bytes(token.bytes) for token in cut.logprobs.content]
    assert b"".join(pieces).startswith(text.encode())
    assert len(b"".join(pieces[:-1])) < len(text.encode())


def test_logit_bias_and_eos(complete, tokenizer):
    assert complete(logit_bias={str(tokenizer.encode("z")[0]): 100}).choices[0].text == "z" * 16
    keys = {"logit_bias": {str(tokenizer.eos_token_id): 100}, "logprobs": 0}
    (ended,) = complete(**keys).choices
    assert (ended.text, ended.finish_reason) == ("", "stop")
    assert ended.logprobs.tokens == [tokenizer.eos_token]  # Scorers drop the last token.
    assert complete(extra_body={"ignore_eos": True}, **keys).usage.completion_tokens == 16


def test_a_chat(chat, model, tokenizer):
    messages = [{"role": "system", "content": "Hm."}, *turns("a cat", "sat", "the 木")]
    ids = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, heading="H", return_dict=False
    )
    reply = greedy(model, ids, 12)
    keys = {"temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    keys |= {"extra_body": {"chat_template_kwargs": {"heading": "H"}}}
    answer = valid(chat(messages=messages, **keys))
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(reply))
    assert answer.usage.prompt_tokens == len(ids)
    rows = logprobs_of(model, ids + reply)[len(ids) - 1 : -1]
    for token, expected in zip(choice.logprobs.content, rows.topk(2).values.tolist(), strict=True):
        assert token.logprob == pytest.approx(expected[0], abs=1e-4)
        assert [other.logprob for other in token.top_logprobs] == pytest.approx(expected, abs=1e-4)
    said = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert said.decode(errors="replace") == choice.message.content
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    again = chat(messages=parts, **keys)
    assert again.choices[0].message == choice.message
    assert again.usage.prompt_tokens_details.cached_tokens >= len(ids) - 1


def test_a_streamed_chat(client, chat):
    keys = {"messages": turns("a"), "n": 3, "seed": 4, "max_tokens": 30, "logprobs": True}
    whole = chat(**keys)
    chunks = [valid(chunk) for chunk in chat(stream=True, **keys)]
    assert len(chunks) > 30
    with client.chat.completions.stream(model="own/tiny", **keys) as stream:
        stream.until_done()
        gathered = stream.current_completion_snapshot
    for ours, theirs in zip(whole.choices, gathered.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert theirs.finish_reason == ours.finish_reason


@pytest.mark.parametrize("seed", range(4))
def test_the_client_gathers_choices_whose_first_text_is_held_back(client, chat, seed):
    keys = {"messages": turns("a"), "n": 3, "seed": seed, "max_tokens": 20, "logprobs": True}
    keys["stop"] = chat(**keys).choices[0].message.content[:8] + "never"
    chunks = [valid(chunk).choices[0] for chunk in chat(stream=True, **keys)]
    opening = [(c.index, c.delta.role, c.delta.content, c.logprobs.content) for c in chunks[:3]]
    assert opening == [(index, "assistant", "", []) for index in range(3)]
    with client.chat.completions.stream(model="own/tiny", **keys) as stream:
        stream.until_done()
        gathered = stream.current_completion_snapshot
    for ours, theirs in zip(chat(**keys).choices, gathered.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert [t.token for t in theirs.logprobs.content] == [
            t.token for t in ours.logprobs.content
        ]


def test_a_reply_may_be_sent_back_as_the_package_dumps_it(chat, chat_model):
    reply = chat(messages=turns("a"), max_tokens=3, temperature=0).choices[0].message
    assert reply.model_dump()["tool_calls"] is None
    plain = turns("a", reply.content, "b")
    lines = [
        plain,
        *([plain[0], reply.model_dump() | more, plain[2]] for more in [{}, {"annotations": []}]),
    ]
    write_records("chats.jsonl", [{"messages": messages} for messages in lines])
    assert (
        chat(messages=lines[1], max_tokens=1).usage.prompt_tokens
        == chat(messages=plain, max_tokens=1).usage.prompt_tokens
    )
    for template in sorted(shared("chat_templates").glob("*.jinja")):
        keys = {"m": chat_model, "chat_template": template, "k": 0, "device": "cpu", "threads": 1}
        result = attempt("sample", "--json", prompts="chats.jsonl", **keys)
        if result.returncode != 0:  # Then the template needs more than a plain chat.
            assert "chats.jsonl, line 1" in result.err, result.err
            continue
        first, *others = (json.loads(line)["prompt_ids"] for line in result.stdout.splitlines())
        assert others == [first, first], template.name


def test_the_context_bounds_a_reply(chat, complete):
    answer = chat(messages=turns("a"), temperature=0)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")
    assert complete([5] * (CONTEXT - 3), temperature=0).usage.completion_tokens == 3
    assert (
        complete([5] * CONTEXT, max_tokens=0, echo=True, logprobs=0).usage.total_tokens == CONTEXT
    )
    for length, keys in [(CONTEXT, {}), (100_000, {}), (1, {"max_tokens": CONTEXT})]:
        with pytest.raises(openai.BadRequestError) as refusal:
            complete([5] * length, **keys)
        assert refusal.value.code == "context_length_exceeded"


def test_errors_become_the_packages_own(client, chat, chat_model):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
    with pytest.raises(openai.BadRequestError, match="not") as refusal:
        chat(messages=turns("a"), response_format=schema)
    assert (refusal.value.param, refusal.value.type) == ("response_format", "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="own/tiny"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="own/tiny", input="a")
    with Server(chat_model, api_key="right") as guarded:
        with client_of(guarded, "wrong") as other, pytest.raises(openai.AuthenticationError):
            other.models.list()
        with client_of(guarded, "right") as other:
            assert other.models.list().data


def test_lm_evaluation_harness_would_score_as_eval_does(server, chat_model, tokenizer):
    """Its local-completions sends this request, and reads the answer so."""
    texts = [
        prose(12, seed).replace("\n", "") + " " + word
        for seed, word in enumerate(["the", "cat", "a", "on", "mat", "sat", "ran", "dog"] * 8)
    ]
    write_records("rows.jsonl", [{"text": text} for text in texts])
    expected = row("eval", m=chat_model, task="lambada", data="rows.jsonl", dtype="float32")
    keys = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    answer = server.complete(
        model="own/tiny", prompt=[tokenizer.encode(text) for text in texts], **keys
    )
    loss = right = 0
    for text, choice in zip(texts, answer["choices"], strict=True):
        word = slice(len(tokenizer.encode(text.rpartition(" ")[0])), -1)
        own, top = (choice["logprobs"][key][word] for key in ["token_logprobs", "top_logprobs"])
        loss -= sum(own)
        right += all(a == max(b.values()) for a, b in zip(own, top, strict=True))
    assert math.exp(loss / len(texts)) == pytest.approx(expected["perplexity"], rel=1e-4)
    assert right / len(texts) == expected["accuracy"] > 0


def test_prometheus_reads_the_metrics(server, complete):
    parser = pytest.importorskip("prometheus_client.parser")

    def read():
        with server.open("/metrics") as response:
            families = parser.text_string_to_metric_families(response.read().decode())
        return {
            (s.name, *s.labels.values()): s.value for family in families for s in family.samples
        }

    before = read()
    complete(n=2, max_tokens=5, temperature=0)
    gain = {key: value - before.get(key, 0) for key, value in read().items()}
    assert gain["backspool_generated_tokens_total",] == 10
    assert gain["backspool_responses_total", "200"] == 2
    assert gain["backspool_first_token_seconds_bucket", "+Inf"] == 1
