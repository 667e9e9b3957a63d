"""Tool loops and structured replies, from the clients that agents are written with."""

import json
import os
from typing import Literal

import pytest
from agents import ANSWER, BOTH, QUESTION, RESULT, THOUGHT, TOOL
from chats import turns
from program import NEEDS_GRAMMAR
from serving import Server

os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
pytestmark = NEEDS_GRAMMAR
FLAT_TOOL = {"type": "function", **TOOL["function"]}


class Place(pydantic.BaseModel):
    town: Literal["Åre", "Oslo"]
    cold: bool


class Town(pydantic.BaseModel):
    town: str


@pytest.fixture(scope="module")
def server(agent_model):
    with Server(agent_model, temperature=0) as running:
        yield running


@pytest.fixture
def connection(server):
    return {"base_url": server.url + "/v1", "api_key": "none", "max_retries": 0}


@pytest.fixture
def client(connection):
    direct = openai.DefaultHttpxClient(trust_env=False)  # Through no proxy.
    with openai.OpenAI(**connection, http_client=direct) as opened:
        yield opened


def whole_chat(client, **keys):
    return client.chat.completions.parse(model="tiny", **keys).choices[0]


def streamed_chat(client, **keys):
    with client.chat.completions.stream(model="tiny", **keys) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [whole_chat, streamed_chat])
def test_chat_completions(client, ask):
    messages, tools = turns(BOTH), [openai.pydantic_function_tool(Town, name="weather")]
    choice = ask(client, messages=messages, tools=tools)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", THOUGHT)
    assert [call.function.parsed_arguments.town for call in calls] == ["Åre", "Oslo"]
    assert len({call.id for call in calls}) == 2 and not choice.message.content
    messages.append(choice.message)
    messages += [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    choice = ask(client, messages=messages, tools=tools)
    assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER)

    message = ask(client, messages=turns(QUESTION), response_format=Place).message
    assert isinstance(message.parsed, Place) and message.reasoning_content == THOUGHT


def whole_response(client, **keys):
    return client.responses.parse(model="tiny", **keys)


def streamed_response(client, **keys):
    with client.responses.stream(model="tiny", **keys) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(pieces) == response.output_text
    return response


@pytest.mark.parametrize("ask", [whole_response, streamed_response])
def test_responses(client, ask):
    response = ask(client, input=QUESTION, tools=[FLAT_TOOL])
    reasoning, call = response.output
    assert (reasoning.type, reasoning.content[0].text) == ("reasoning", THOUGHT)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"town": "Åre"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    response = ask(client, input=[*turns(QUESTION), reasoning, call, result], tools=[FLAT_TOOL])
    assert (response.status, response.output_text) == ("completed", ANSWER)
    assert isinstance(ask(client, input=QUESTION, text_format=Place).output_parsed, Place)


def test_responses_have_openais_shapes(server):
    body = {"input": QUESTION, "tools": [FLAT_TOOL | {"strict": False}], "max_output_tokens": 3}
    cut = openai.types.responses.Response.model_validate(server.ask("/v1/responses", body))
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.usage.output_tokens == 3
    event = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for tools in [body["tools"], []]:
        with server.open("/v1/responses", {"input": QUESTION, "tools": tools, "stream": True}) as r:
            lines = [line[6:] for line in r.read().splitlines() if line.startswith(b"data: ")]
        assert [event.validate_json(line).type for line in lines][-1] == "response.completed"


def weather(town: str) -> str:
    """Gives degrees."""
    assert town == "Åre"
    return RESULT


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(connection, uses_responses):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="tiny",
        use_responses_api=uses_responses,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        **connection,
    )
    tool = pytest.importorskip("langchain_core.tools").tool(weather)
    reply = chat.bind_tools([tool]).invoke(QUESTION)
    history = [("user", QUESTION), reply, *map(tool.invoke, reply.tool_calls)]
    assert "".join(piece.text for piece in chat.bind_tools([tool]).stream(history)) == ANSWER
    for method in ["json_schema", "function_calling"]:
        assert isinstance(chat.with_structured_output(Place, method=method).invoke(QUESTION), Place)


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(connection, kind):
    ai = pytest.importorskip("pydantic_ai")
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    provider = pytest.importorskip("pydantic_ai.providers.openai").OpenAIProvider(
        openai_client=openai.AsyncOpenAI(**connection, http_client=direct)
    )
    model = getattr(pytest.importorskip("pydantic_ai.models.openai"), kind)(
        "tiny", provider=provider
    )
    ai.Agent.instrument_all(False)
    run = ai.Agent(model, tools=[weather]).run_sync(QUESTION)
    assert run.output == ANSWER and run.usage.tool_calls == 1
    for output in [Place, ai.NativeOutput(Place)]:
        assert isinstance(ai.Agent(model, output_type=output).run_sync(QUESTION).output, Place)
