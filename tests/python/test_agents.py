"""Tools, reasoning and schemas, from Python."""

import json
import re

import pytest
from agents import ANSWER, PLACE, QUESTION, RESULT, THOUGHT, TOOL
from chats import turns
from package import backspool
from program import NEEDS_GRAMMAR


@pytest.fixture(scope="module")
def model(agent_model):
    return backspool.load(agent_model, temperature=0, quiet=True)


def test_a_tool_loop(model):
    messages = turns(QUESTION)
    reply = model.chat(messages, tools=[TOOL])
    (call,) = reply.tool_calls
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("", THOUGHT, "tool_calls")
    assert (call.name, call.arguments) == ("weather", {"town": "Åre"})
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert model.chat(messages, tools=[TOOL]).text == ANSWER


def test_a_stream_leaves_out_the_reasoning(model):
    stream = model.stream(turns(QUESTION))
    assert ("".join(stream), stream.result.reasoning) == (ANSWER, THOUGHT)


@NEEDS_GRAMMAR
def test_schemas_and_patterns(model):
    assert list(json.loads(model.chat(turns(QUESTION), json_schema=PLACE).text)) == ["town", "cold"]
    assert re.fullmatch(r"\d{3}", model.generate("a", regex=r"\d{3}").text)
    with pytest.raises(backspool.InputError, match="uniqueItems"):
        model.generate("a", json_schema={"uniqueItems": True})
