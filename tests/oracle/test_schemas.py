"""Whatever the masks let a model finish is valid under `jsonschema`, or matches under `re`."""

import json
import re

import pytest
from agents import TEMPLATES
from chats import turns
from program import NEEDS_GRAMMAR, run, shared
from serving import Server

jsonschema = pytest.importorskip("jsonschema")
pytestmark = NEEDS_GRAMMAR


def of(kind, **keywords):
    return {"type": kind, **keywords}


def record(required=(), **properties):
    return of("object", properties=properties, required=list(required), additionalProperties=False)


SMALL = of("integer", minimum=0, maximum=9)
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
ENFORCED = [
    {},
    of(["null", "boolean"], title="T", format="date", unknown={"not": {}}),
    {"enum": [1, "a\n", None, [1, {"b": "é"}]], "type": ["string", "array"]},
    {"const": {"a": 1.5}},
    {"enum": [1, 5, "abc", "d"], "maximum": 3, "maxLength": 2},
    of("integer", exclusiveMinimum=-12, maximum=2**63 - 1),
    of("integer", minimum=0.5, exclusiveMaximum=3, multipleOf=1),
    of("number", exclusiveMinimum=0, exclusiveMaximum=0.025),
    of("number", maximum=-99.5),
    of("number", minimum=1, maximum=2, exclusiveMaximum=True) | DRAFT_4,
    of("number", minimum=1e25),
    of("integer", minimum=-(10**25) - 10**11, exclusiveMaximum=-(10**25) - 1),
    {"enum": [1e25, 2**64 - 1, str(10**30)]},
    of("string", minLength=3, maxLength=5),
    of("string", minLength=130, maxLength=140),
    of("string", pattern=r'^"\\\n'),
    of("string", pattern=r"^(ab|[^\sa-z]){2}\.$|^é"),
    of("string", pattern=r"^\d+-$", minLength=3, maxLength=4),
    of("array", items=SMALL, minItems=2, maxItems=3, uniqueItems=False),
    of("array", prefixItems=[SMALL, of("null")], items=False, minItems=1),
    of("array", items=[SMALL], additionalItems=of("null"), minItems=3) | DRAFT_7,
    of("array", prefixItems=[of("integer")], items=SMALL, minItems=1) | DRAFT_7,
    of("object", maxProperties=0),
    of("object", properties={"a": SMALL, "b": SMALL}, required=["b"], maxProperties=1),
    record(["a"], a={"$id": "urn:inner", "$defs": {"b": SMALL}, "$ref": "#/$defs/b"})
    | {"$defs": {"b": of("null")}},
    of("object", properties={"a": SMALL, "": False}, required=["b"]),
    of("object", properties={"a": of("null")}, additionalProperties=SMALL, minProperties=1),
    of("object", patternProperties={"^x[ab]$": SMALL}, additionalProperties=False),
    of("object", propertyNames={"enum": ["a", "b"]}, additionalProperties=SMALL),
    record(a=SMALL, b=SMALL) | {"maxProperties": 2, "anyOf": [{"required": ["b"]}]},
    record(["a"], a=SMALL, next={"$ref": "#"}),
    {"$defs": {"a b/c": SMALL}, "$ref": "#/$defs/a%20b~1c", "minimum": 7},
    {"allOf": [record(a=SMALL, b=SMALL), {"properties": {"a": {"minimum": 8}}, "required": ["a"]}]},
    {"oneOf": [SMALL, record(["k"], k={"const": 1}), record(["k"], k={"const": 2}, a=SMALL)]},
]
REFUSED = {
    "not": {"not": SMALL},
    "if": {"if": SMALL, "then": {"minimum": 3}},
    "oneOf": {"oneOf": [SMALL, of("number")]},
    "two of its branches": {"oneOf": [{"const": 1}, {"const": 2}]} | DRAFT_4,
    "const cannot": {"const": 2**64 + 1},
    "64 bits": {"enum": [[-(2**63) - 1]]},
    "40 digits": of("number", minimum=1e300),
    "$id": record(a={"$id": "urn:inner", "$ref": "#/$defs/b"}) | {"$defs": {"b": SMALL}},
    "multipleOf": of("integer", multipleOf=3),
    "uniqueItems": of("array", uniqueItems=True),
    "contains": of("array", contains=SMALL),
    "unevaluatedItems": of("array", unevaluatedItems=False),
    "unevaluatedProperties": of("object", unevaluatedProperties=False),
    "dependentRequired": of("object", dependentRequired={"a": ["b"]}),
    "dependentSchemas": of("object", dependentSchemas={"a": False}),
    "dependencies": of("object", dependencies={"a": ["b"]}),
    "minProperties": of("object", minProperties=2),
    "maxProperties": of("object", maxProperties=2),
    "patternProperties": record(a=SMALL) | {"patternProperties": {"a": False}},
    "propertyNames": record(a=SMALL) | {"propertyNames": {"minLength": 2}},
    "$dynamicRef": {"$dynamicRef": "#a"},
    "$ref": {"$ref": "other.json"},
    "pattern": {"enum": ["a"], "pattern": "b"},
    "lookahead": of("string", pattern="(?!a)"),
    "\\1": of("string", pattern=r"(a)\1"),
    "maxLength": of("string", pattern="^a+b+$", maxLength=5),
    "type": of("dict"),
    "no value": record(["a"], a=of("integer", minimum=1.2, maximum=1.8)),
    "32 deep": json.loads('{"items":' * 33 + "{}" + "}" * 33),
    "131072": {"description": "a" * 131072},
    "500 properties": record(**{f"p{i}": {} for i in range(501)}),
    "states": of("string", pattern="^((.{100}){100}){100}$"),
}


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random_model")
    lines = [json.dumps(ENFORCED, indent=indent, ensure_ascii=False) for indent in (None, 1)]
    (folder / "text.txt").write_text("".join(lines) * 4)
    shape = {"model": "llama", "n_layer": 1, "n_head": 1, "n_embd": 16, "block_size": 1024}
    data = {"dataset": folder / "text.txt", "tokenizer": "bpe", "vocab_size": 400}
    steps = {"max_iters": 1, "batch_size": 1, "learning_rate": 1e-9, "val_fraction": 0.3}
    run("train", out_dir=folder, device="cpu", eval_iters=1, **shape, **data, **steps)
    return folder / "last"


@pytest.fixture(scope="module")
def server(random_model):
    with Server(random_model, speculate=4) as running:
        yield running


def biases(server):
    """Without a push, random weights would seldom close what they open."""
    ids = [server.ask("/tokenize", {"prompt": closer})["tokens"][-1] for closer in '",}]']
    return dict(zip(ids, [3.5, 2, 2, 2], strict=True))


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def finished_replies(server, count, **body):
    answer = server.complete(
        prompt="a", n=count, seed=1, max_tokens=1000, logit_bias=biases(server), **body
    )
    return [choice["text"] for choice in answer["choices"] if choice["finish_reason"] == "stop"]


@pytest.mark.parametrize("schema", ENFORCED, ids=lambda schema: json.dumps(schema)[:60])
def test_each_keyword_is_enforced(server, schema):
    replies = finished_replies(server, 16, response_format=formatted(schema))
    assert len(replies) >= 8
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema)


@pytest.mark.parametrize("words", REFUSED)
def test_the_rest_are_refused_by_name(server, words):
    body = {"prompt": "a", "response_format": formatted(REFUSED[words])}
    error = server.ask("/v1/completions", body, 400)["error"]
    assert words in error["message"] and error["param"] == "response_format"


@pytest.mark.parametrize(
    "regex", [r"(yes|no)!?", r"[\d\-]{3,5} é+\n", r'^"[^a-y\s]{0,200}"$', "a{,2}{"]
)
def test_a_regex_matches_whole(server, regex):
    replies = finished_replies(server, 8, regex=regex)
    assert replies and all(re.fullmatch(regex, reply) for reply in replies)


def test_public_schemas(server):
    refused, finished, unfinished = 0, 0, []
    for line in shared("schemas/schemas.jsonl").read_text().splitlines():
        case = json.loads(line)
        body = {"response_format": formatted(case["schema"])}
        with server.open("/v1/completions", body | {"prompt": "a", "max_tokens": 0}) as response:
            if response.status == 400:
                refused += 1
                continue
        replies = finished_replies(server, 2, **body)
        finished += len(replies)
        unfinished += [] if replies else [case["name"]]
        for reply in replies:
            jsonschema.validate(json.loads(reply), case["schema"])
    print(f"{refused} refused; {finished} replies finished; none did for {unfinished}")
    assert refused <= 15 and len(unfinished) <= 10


@pytest.mark.parametrize("template", ["json", "tagged", "quoted", "bare"])
def test_a_required_call_obeys_its_schema(random_model, template):
    schemas = {
        "a": record(["zip", "n"], zip=of("string", pattern=r"^0\d$"), n=SMALL, on=of("boolean")),
        "b": record(
            ["all"], all=of("array", items=record(s=of("string", maxLength=2)), maxItems=2)
        ),
    }
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]
    with Server(random_model, chat_template=TEMPLATES / f"{template}.jinja") as server:
        messages = turns("a", "<think>b</think>" if template == "tagged" else "")
        body = {"messages": messages, "continue_final_message": True, "tools": tools, "seed": 1}
        body |= {"tool_choice": "required", "parallel_tool_calls": False, "n": 16}
        choices = server.ask("/v1/chat/completions", body)["choices"]
    calls = [
        call["function"] for choice in choices for call in choice["message"].get("tool_calls", [])
    ]
    assert {call["name"] for call in calls} == {"a", "b"}
    assert {choice["finish_reason"] for choice in choices} <= {"tool_calls", "length"}
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
