"""What the server guards against: other sites, bad requests, slow clients, signals and failures."""

import json
import os
import shutil
import signal
import socket
import struct
from pathlib import Path

import pytest
from chats import turns
from program import HAS_MPI, MODELS, PROGRAM, mpirun, refused, stand_in_cards
from serving import ENDLESS, Server, children_of, events, message, response_on, until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def server(chat_model):
    with Server(chat_model) as running:
        yield running


def texts(answer):
    return [choice["text"] for choice in answer["choices"]]


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("127.0.0.1", 200), ("[::1]:1", 200), ("site.invalid:1", 403)],
)
def test_only_a_page_of_this_machine_may_post(server, host, status):
    headers = {"Host": host, "Origin": f"http://{host}", "Content-Type": "application/json"}
    server.ask("/tokenize", {"prompt": "a"}, status, headers=headers)


@pytest.mark.parametrize("path", ["/", "/health", "/metrics", "/v1/models", "/tokenize", "/none"])
def test_every_route_checks_the_host(server, path):
    error = server.ask(path, status=403, headers={"Host": "site.invalid"})["error"]
    assert "--allowed-hosts" in error["message"]


def test_a_proxy_may_pass_its_own_name(chat_model):
    with Server(chat_model, allowed_hosts="Proxy.invalid") as behind:
        behind.ask("/v1/models", headers={"Host": "proxy.invalid:443"})
        behind.ask("/v1/models", status=403, headers={"Host": "site.invalid"})


def test_each_refusal_is_a_line_of_the_log_with_no_prompt(chat_model):
    Path("own.jinja").write_text("{{ raise_exception('no ' + messages[0].content) }}")
    cases = [
        (message({"prompt": ["it's private", 1]}), 400, "must be a string"),
        (message({"prompt": {"a": "' private '\n"}}), 400, "prompt is"),
        (message(b'{"prompt": "private'), 400, "not valid JSON"),
        (message({"prompt": "private", "grammar": "a"}), 400, "grammar"),
        (message({"prompt": "private", "max_tokens": 10**6}), 400, "context"),
        (message({"messages": turns([{"private": 1}])}, CHAT), 400, "message 1"),
        (message({"messages": turns("private")}, CHAT), 400, "template"),
        (message({"model": "other"}), 404, "other"),
        (b"GET /none?private HTTP/1.1\r\n\r\n", 404, "GET /none"),
        (b"private\n\n\r\n\r\n", 400, "not valid HTTP"),
    ]
    with Server(chat_model, chat_template="own.jinja") as logged:
        for data, status, cause in cases:
            before = logged.log()
            logged.complete(prompt="private", max_tokens=1)
            with logged.connect(data) as connection:
                assert response_on(connection).status == status
            (line,) = logged.log().removeprefix(before).splitlines()
            assert line.startswith(str(status)) and cause in line
    assert "private" not in logged.log()


@pytest.mark.skipif(b"__asan_init" in PROGRAM.read_bytes(), reason="it keeps freed memory")
def test_large_requests_leave_no_memory_behind(chat_model):
    def resident():
        status = Path(f"/proc/{fresh.process.pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    bodies = [{"prompt": [[]] * 200_000}, {"a": [{"b": "c"}] * 100_000}, {"prompt": [1] * 300_000}]
    with Server(chat_model) as fresh:
        before = resident()
        for body in bodies * 3:
            fresh.ask(COMPLETIONS, body, 400)
        assert resident() - before < 24 << 20


def test_a_key_read_from_a_file_may_end_its_line(chat_model):
    with Server(chat_model, env={"BACKSPOOL_API_KEY": "key\n"}) as keyed:
        keyed.ask("/v1/models", headers={"Authorization": "Bearer key"})
        keyed.ask("/v1/models", status=401)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (message(b"{"), 400),
        (message(b"[]"), 400),
        (message(b'{"prompt": "\xff"}'), 400),
        (message(b"[" * 100_000), 400),
        (message(ENDLESS | {"n": 128, "logprobs": 20}), 400),
        (message({}, "/completions"), 404),
        (message({}, "/health"), 405),
        (b"OPTIONS /v1/completions HTTP/1.1\r\nOrigin: http://site.invalid\r\n\r\n", 405),
        (message({}, headers="Origin: http://site.invalid\r\nContent-Type: text/plain\r\n"), 415),
        (message({}, headers="Content-Encoding: gzip\r\n"), 415),
        (b"\x16\x03\x01\x02\x00", 400),
        (message({}, headers="Transfer-Encoding: chunked\r\n"), 400),
        (message({}, headers="Content-Length: 1\r\n"), 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: 8388609\r\n\r\n", 413),
        (message(b" " * (9 << 20)), 413),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n800001\r\n", 413),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;" + b"a" * 40_000, 431),
        (message({}, headers="A: b\r\n" * 6000), 431),
        (b"GET /" + b"a" * 40_000, 431),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_get_their_status(server, data, status):
    with server.connect(data) as connection, response_on(connection) as response:
        assert response.status == status
        assert set(json.load(response)["error"]) == {"message", "type", "param", "code"}
        assert not any(name.lower().startswith("access-control") for name in response.headers)


def test_a_body_at_the_limit_is_taken(server):
    assert server.ask("/tokenize", b'{"prompt": "a"}'.ljust(8 << 20))["count"] == 1


def test_one_connection_takes_requests_in_every_form(server):
    body = {"prompt": "a", "max_tokens": 3, "temperature": 0}
    expected = texts(server.complete(**body))
    head, data = message(body, headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with server.connect(head + b"\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(data)
        assert texts(json.load(response_on(connection))) == expected
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in data) + b"0\r\n\r\n")
        assert texts(json.load(response_on(connection))) == expected
        old = message(body | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
        connection.sendall(message(body) + HEALTH.replace(b"GET", b"HEAD") + HEALTH + old)
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    bodies = [reply.partition(b"\r\n\r\n")[2] for reply in replies]
    assert texts(json.loads(bodies[0])) == expected
    assert bodies[1:3] == [b"", b'{"status": "ok"}']
    assert bodies[3].startswith(b"data: {") and bodies[3].endswith(b"data: [DONE]\n\n")


def test_the_key_guards_all_but_the_page_and_health(chat_model):
    with Server(chat_model, env={"BACKSPOOL_API_KEY": "s3cret"}) as server:
        for wrong in ["", "Bearer", "Bearer s3cre", "Bearer s3crets", "Basic  s3cret", "s3cret"]:
            for path, body in [("/v1/models", None), ("/metrics", None), ("/tokenize", {})]:
                error = server.ask(path, body, 401, headers={"Authorization": wrong})["error"]
                assert error["code"] == "invalid_api_key"
        server.ask(COMPLETIONS, {"prompt": "private"}, headers={"Authorization": "bearer s3cret"})
        server.ask(COMPLETIONS, b"private", 400, headers={"Authorization": "Bearer s3cret"})
        server.ask("/health")
        with server.open("/") as page:
            assert page.status == 200
    assert server.url.startswith("http://127.0.0.1:")
    assert "private" not in server.log() and "s3cret" not in server.log()


def test_what_cannot_start_is_refused(server, chat_model):
    refused(["port", "in use"], "serve", m=chat_model, port=server.address[1])
    refused("api_key", "serve", m=chat_model, port=0, api_key="")
    refused("missing.jinja", "serve", m=chat_model, port=0, chat_template="missing.jinja")
    refused("-m", "serve", port=0)


@pytest.mark.parametrize("command", ["serve", "sample", "chat", "tokenize"])
def test_a_second_model_is_refused(command):
    refused("one model", command, "-m", MODELS / "gpt2", "--model", MODELS / "llama")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequences(server, stream):
    before = server.metrics()["abandoned_requests_total"]
    with server.connect(message(ENDLESS | {"n": 3, "stream": stream})):
        until(lambda: server.metrics()["running_sequences"] == 3)
    until(server.is_idle)
    assert server.metrics()["abandoned_requests_total"] == before + 1


def test_a_full_queue_says_so(chat_model):
    with Server(chat_model, max_sequences=1, max_queue=2) as server:
        server.ask(COMPLETIONS, {"n": 4}, 400)
        with server.connect(message(ENDLESS | {"n": 2})):
            until(lambda: server.metrics()["waiting_sequences"] == 1)
            with server.open(COMPLETIONS, {"n": 2, "stream": True}) as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
        until(server.is_idle)
        assert len(server.complete(n=3)["choices"]) == 3


def without_reading(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(server.address)
    connection.sendall(message(body | {"stream": True, "logprobs": 20}))
    return connection


def test_a_slow_reader_stalls_no_one_and_loses_nothing(server):
    finished = server.metrics()["request_seconds_count"]
    with without_reading(server, ENDLESS | {"n": 32, "max_tokens": 300}) as slow:  # About 7 MB.
        until(lambda: server.metrics()["request_seconds_count"] > finished)
        assert server.complete(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        choices = [event["choices"][0] for event in events(response_on(slow))]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 32 * 300


def test_idle_clients_are_dropped(chat_model):
    with Server(chat_model, idle_timeout=1) as server:
        waiting = server.connect(message(ENDLESS))
        silent, halfway = server.connect(), server.connect(message({})[:-1])
        deaf = without_reading(server, ENDLESS | {"n": 64, "max_tokens": 2900})
        with waiting, silent, halfway, deaf:
            assert silent.recv(1) == b""
            assert response_on(halfway).status == 408
            until(lambda: server.metrics()["abandoned_requests_total"] == 1)
            until(lambda: server.metrics()["running_sequences"] == 1)


def test_a_signal_drains(chat_model):
    with Server(chat_model) as server:
        request = message({"max_tokens": 5, "ignore_eos": True})
        idle, halfway = server.connect(), server.connect(request[:-1])
        body = ENDLESS | {"max_tokens": 4000, "stream": True}
        with idle, halfway, server.open(COMPLETIONS, body) as stream:
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            assert not server.is_listening()
            halfway.sendall(request[-1:])
            assert json.load(response_on(halfway))["usage"]["completion_tokens"] == 5
            assert list(events(stream))[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait() == 0


def test_a_second_signal_does_not(chat_model):
    with Server(chat_model) as server, server.open(COMPLETIONS, ENDLESS | {"stream": True}):
        server.process.send_signal(signal.SIGINT)
        until(lambda: "another signal" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == -signal.SIGINT


def test_damaged_weights_fail_a_request_and_not_the_server(chat_model):
    shutil.copytree(chat_model, "damaged", ignore=shutil.ignore_patterns("backspool.json"))
    data = bytearray((file := Path("damaged/model.safetensors")).read_bytes())
    start = 8 + struct.unpack("<Q", data[:8])[0]
    first, end = json.loads(data[8:start])["model.norm.weight"]["data_offsets"]
    data[start + first : start + end] = struct.pack("<f", 3e38) * ((end - first) // 4)
    file.write_bytes(data)
    with Server("damaged") as server:
        assert server.ask(COMPLETIONS, {"n": 2}, 500)["error"]["type"] == "server_error"
        with server.open(COMPLETIONS, {"stream": True}) as stream:
            assert "finite" in json.loads(stream.read().removeprefix(b"data: "))["error"]["message"]
        until(server.is_idle)


def test_a_failed_allocation_fails_its_requests_and_not_the_server(server, chat_model):
    body = {"prompt": "the cat", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    expected = server.complete(**body, logprobs=0)["choices"][0]
    with Server(chat_model, device="cuda", env=stand_in_cards("n"), cache_tokens=256) as card:
        Path("full").touch()  # A graph needs memory of its own, some steps into a reply.
        error = card.ask(COMPLETIONS, body, 500)["error"]
        assert "out of memory" in error["message"] and "500" in card.log()
        with card.open(COMPLETIONS, body | {"stream": True}) as stream:
            assert b"out of memory" in stream.read()
        until(card.is_idle)
        Path("full").unlink()
        # What those left in the cache is right.
        again = card.complete(**body | {"prompt": "the cat" + expected["text"], "max_tokens": 5})
        assert texts(again) == texts(
            server.complete(**body | {"prompt": "the cat" + expected["text"], "max_tokens": 5})
        )
        found = card.complete(**body, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"]
        assert found == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-4)


def naps_of(rank):
    status = Path(f"/proc/{rank}/status").read_text()
    return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])


@pytest.mark.skipif(not HAS_MPI, reason="needs MPI")
@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
@pytest.mark.costly
def test_ranks_serve_one_model(server, chat_model, split):
    body = {
        "prompt": ["the cat", "a 木"],
        "n": 2,
        "seed": 2**62 + 1,
        "max_tokens": 25,
        "echo": True,
    }
    body |= {"stop": ["slept", "é m"], "logit_bias": {"97": 2.5}, "logprobs": 2, "min_p": 0.01}
    expected = server.complete(**body)["choices"]
    keys = {"prefix": mpirun(2), "env": {"BACKSPOOL_RANK_TIMEOUT": "3"}, split: 2}
    with Server(chat_model, **keys) as ranks:
        with ranks.connect(message(ENDLESS)):
            until(lambda: ranks.metrics()["running_sequences"] == 1)
            for ours, one in zip(ranks.complete(**body)["choices"], expected, strict=True):
                assert ours["text"] == one["text"]
                logprobs = one["logprobs"]["token_logprobs"]
                assert ours["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=2e-4)
        until(ranks.is_idle)
        # An idle rank sleeps, and 400 naps last longer than the timeout.
        last = children_of(ranks.process)[-1]
        naps = naps_of(last)
        until(lambda: naps_of(last) > naps + 400)
        with ranks.open(COMPLETIONS, ENDLESS | {"max_tokens": 500, "stream": True}) as stream:
            os.kill(last, signal.SIGTERM)
            assert list(events(stream))[-1]["choices"][0]["finish_reason"] == "length"
        assert ranks.process.wait() == 0, ranks.log()
