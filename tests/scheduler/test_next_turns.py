"""On every route, a next turn is parsed only where it is new, and still gives what vLLM's whole app would."""

import asyncio
import json
import random
from array import array
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cluster.protocol.placeholders import expand_placeholders
from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.tokenize import image_expansions
from cluster.router.tokenize.chat import shape_of
from cluster.router.tokenize.dry_run import DryRun
from cluster.router.tokenize.renderer import TooLong
from cluster.router.tokenize.segments import SEGMENT_MESSAGES
from cluster.router.tokenize.template_sandbox import speed_up_sandbox

CHAT, MESSAGES, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"
# As real ones do, it numbers the messages, and drops the reasoning that came before the user's last words.
TEMPLATE = """
{%- set asked = messages | map(attribute='role') | list | reverse | list %}
{{- tools | tojson if tools else '' }}
{%- for message in messages %}
    {{- '<|im_start|>%s %d\\n' % (message.role, loop.index) }}
    {{- message.reasoning or '' if 'user' not in asked[:loop.revindex0] else '' }}
    {{- (message.content or '') | trim }}
    {%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}
"""
# With it, vLLM moves later system messages to the start.
SYSTEM_FIRST = "{% for m in messages %}{{ refuse() if m.role == 'system' and loop.index0 else '' }}{% endfor %}"
ARGUMENTS = '{"at":  "é"}'
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
QUESTION = {"role": "user", "content": " Why? "}
ANSWER = {"role": "assistant", "content": "So."}
REMINDER = {"role": "system", "content": "Be brief."}
TURNS = [QUESTION, ANSWER, QUESTION]


def texts(kind):
    return [{"type": kind, "text": "One"}, {"type": kind, "text": "<|im_end|>two"}]


ITEMS = {
    CHAT: [
        {"role": "user", "content": texts("text")},
        ANSWER | {"reasoning": "Hm."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Seen."},
        {"role": "developer", "content": "Be kind."},
    ],
    MESSAGES: [
        {"role": "user", "content": texts("text")},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, *texts("text")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": 1.0}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Seen."}, *texts("text")]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": texts("text")}]},
    ],
    RESPONSES: [
        {"type": "message", "role": "user", "content": texts("input_text")},
        {"type": "message", "role": "assistant", "content": texts("output_text")},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "1", "output": "Seen."},
        {"role": "developer", "content": "Be kind."},
    ],
}
SCHEMA = {"type": "object", "properties": {}}
AGENT_FIELDS = {
    CHAT: {"tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]},
    MESSAGES: {"tools": [{"name": "look", "input_schema": SCHEMA}], "system": texts("text")},
    RESPONSES: {"tools": [{"type": "function", "name": "look", "parameters": SCHEMA}], "instructions": "Help."},
}
each_chat_route = pytest.mark.parametrize("path", ITEMS)


def load(model, *flags):
    flags += ("--enable-lora", "--lora-modules", "adapter=/adapter", "--served-model-name", "tiny")
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    return asyncio.run(DryRun.load(model, list(flags), ("generate",), 8000))


@pytest.fixture(scope="module")
def dry_run(tiny_model):
    return load(tiny_model("attention"), "--chat-template", TEMPLATE)


@pytest.fixture(scope="module")
def merging(tiny_model):
    return load(tiny_model("attention"), "--chat-template", SYSTEM_FIRST + TEMPLATE)


@pytest.fixture(scope="module")
def vision(tiny_model):
    return load(tiny_model("vision"), "--limit-mm-per-prompt", '{"image": 3}')


@dataclass
class Work:
    calls: list
    app_runs: int
    ran_whole: bool  # the app got the client's own body
    parsed_messages: int


def as_lists(calls):
    return [replace(call, prompt=replace(call.prompt, tokens=list(call.prompt.tokens))) for call in calls]


async def turn(dry_run, path, prompt, tenant=None, **fields):
    """Returns the work that it took, having compared its calls with the whole app's."""
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    body = {"model": "tiny", limit: 500, {RESPONSES: "input", COMPLETIONS: "prompt"}.get(path, "messages"): prompt}
    body |= fields
    raw = json.dumps(body).encode()
    next_turns = dry_run._next_turns
    with (
        patch.object(dry_run, "_try", wraps=dry_run._try) as whole,
        patch.object(next_turns, "_run_app", wraps=next_turns._run_app) as for_settings,
        patch.object(dry_run._engine, "parse", wraps=dry_run._engine.parse) as parse,
    ):
        calls = await dry_run.calls(path, raw, tenant, fields=body)
    assert json.dumps(body).encode() == raw
    assert as_lists(calls) == as_lists(await dry_run.calls(path, raw, tenant))
    parsed_messages = sum(len(call.args[0]) for call in parse.call_args_list)
    return Work(calls, whole.call_count + for_settings.call_count, whole.called, parsed_messages)


def numbered(count):
    return [{"role": ("user", "assistant")[number % 2], "content": f"Number {number}."} for number in range(count)]


@each_chat_route
@pytest.mark.parametrize("seed", range(6))
async def test_next_and_edited_turns_give_the_whole_apps_prompt(dry_run, merging, path, seed):
    rng = random.Random(seed)
    merges = seed >= 4
    items = [*ITEMS[path], QUESTION, ANSWER, *[REMINDER] * (path == MESSAGES or not merges)]
    fields = {"cache_salt": f"salt{seed}", "stream": seed == 1} | (AGENT_FIELDS[path] if seed % 2 else {})
    if path == CHAT:
        fields |= {"add_generation_prompt": seed != 1, "echo": seed == 2}
    messages = [QUESTION]
    for number in range(25):
        messages += rng.choices(items, k=rng.randint(0, 5))
        if number % 4 == 3:
            place = rng.randrange(1, len(messages))
            messages[place : place + rng.randint(0, 2)] = [rng.choice(items)]
        work = await turn(merging if merges else dry_run, path, messages, **fields)
        assert (len(work.calls), work.ran_whole, work.app_runs) == (1, False, number == 0)


@each_chat_route
async def test_only_the_messages_near_a_change_are_parsed(dry_run, path):
    messages = numbered(101)
    assert (await turn(dry_run, path, messages[:-2], "editor")).parsed_messages == 99
    assert 2 <= (await turn(dry_run, path, messages, "editor")).parsed_messages <= SEGMENT_MESSAGES + 3
    messages[50] = QUESTION
    assert 1 <= (await turn(dry_run, path, messages, "editor")).parsed_messages <= SEGMENT_MESSAGES + 1
    work = await turn(dry_run, path, messages, "editor", temperature=0.5)
    assert (work.app_runs, work.ran_whole, work.parsed_messages) == (1, False, 0)


async def test_an_agents_moving_mark_and_billing_header_cost_no_more_than_its_last_messages(dry_run):
    starts = set()
    for count in (97, 99, 101):
        *messages, last = numbered(count)
        part = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
        messages.append(last | {"content": [part]})
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {count}", "Help.")]
        work = await turn(dry_run, MESSAGES, messages, "agent", system=system)
        starts.add(shape_of({"system": system, "messages": messages}, 1000, None).chain[0])
    assert (work.app_runs, len(starts)) == (0, 1)
    assert work.parsed_messages <= SEGMENT_MESSAGES + 4


@each_chat_route
async def test_a_tenant_gains_nothing_from_another_who_sent_the_same(dry_run, path):
    first, again, other = [await turn(dry_run, path, numbered(21), tenant) for tenant in ("one", "one", "other")]
    assert (again.app_runs, again.parsed_messages) == (0, 0)
    assert (other.app_runs, other.parsed_messages) == (first.app_runs, first.parsed_messages) == (1, 21)


@pytest.mark.parametrize("prompt", ["A text.", ["A text."], [1, 2, 3], [[1, 2, 3]]])
@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": 1}, {"model": "adapter", "cache_salt": "salt"}])
async def test_a_completion_with_known_settings_needs_no_app(dry_run, prompt, fields):
    await turn(dry_run, COMPLETIONS, "Before.", **fields)
    work = await turn(dry_run, COMPLETIONS, prompt, **fields)
    assert (len(work.calls), work.app_runs) == (1, 0)


TOOL_ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}}
TOOL_ADDITION["tool"]["definition"]["input_schema"] = SCHEMA


@pytest.mark.parametrize(
    ("path", "prompt", "fields"),
    [
        (MESSAGES, [QUESTION, {"role": "system", "content": [TOOL_ADDITION]}, *numbered(21)], {}),
        (RESPONSES, [{"type": "additional_tools", "tools": AGENT_FIELDS[RESPONSES]["tools"]}, *TURNS], {}),
        (RESPONSES, [QUESTION, ITEMS[RESPONSES][1] | {"status": "in_progress"}], {}),
        (RESPONSES, TURNS, {"truncation": "auto"}),
        (CHAT, TURNS, {"truncate_prompt_tokens": 5}),
        (COMPLETIONS, ["One", "Two"], {}),
        (COMPLETIONS, [1, 2, 3], {"truncate_prompt_tokens": 2}),
    ],
)
async def test_what_reaches_beyond_its_own_place_is_left_to_the_whole_app(dry_run, path, prompt, fields):
    assert (await turn(dry_run, path, prompt, **fields)).ran_whole


@pytest.mark.parametrize("kind", ["disabled", "adaptive"])
async def test_vllms_own_trials_of_a_template_leave_the_prompt_alone(merging, kind):
    assert not (await turn(merging, MESSAGES, TURNS, thinking={"type": kind})).ran_whole


@each_chat_route
@pytest.mark.parametrize("last", [{"content": "No role."}, "no object", {"role": "user", "content": "long" * 2000}])
async def test_a_next_turn_that_the_engine_would_refuse_gives_no_prompt(dry_run, path, last):
    assert (await turn(dry_run, path, TURNS)).calls
    assert (await turn(dry_run, path, [*TURNS, last])).calls == []


@pytest.mark.parametrize("prompt", [[], [-1], [1.5], [1] * 8001, {"1": 1}, 1, None])
async def test_a_completion_that_the_engine_would_refuse_gives_no_prompt(dry_run, prompt):
    assert (await turn(dry_run, COMPLETIONS, prompt)).calls == []


@each_chat_route
async def test_an_answers_limit_beyond_the_context_costs_the_whole_app_only_if_vllm_refuses_it(dry_run, path):
    work = await turn(dry_run, path, [{"role": "user", "content": "long" * 1900}])
    assert work.ran_whole == (work.calls == [])


@each_chat_route
async def test_a_chat_that_is_too_long_is_refused_in_vllms_words_and_parsed_once(dry_run, path):
    body = {"model": "tiny", "max_tokens": 1, "input" if path == RESPONSES else "messages": numbered(501)}
    with (
        patch.object(dry_run._engine, "_render_messages", wraps=dry_run._engine._render_messages) as render,
        pytest.raises(TooLong, match="maximum context length is 8000 tokens"),
    ):
        await dry_run.calls(path, json.dumps(body).encode(), "too long", strict=True, fields=body)
    assert sum(len(call.args[0]) for call in render.call_args_list) == 501 + 1  # and the stand-in


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", RESPONSES])
async def test_a_clients_text_is_never_taken_for_vllms_refusal_of_a_length(dry_run, path):
    words = '{"message":"This model\'s maximum context length is a secret'
    body = {"model": words, "max_tokens": 1, "input" if path == RESPONSES else "messages": numbered(1)}
    for text in (words, words[12:]):
        assert await dry_run.calls(path, json.dumps(body | {"model": text}).encode(), strict=True) == []


async def test_a_next_turn_gets_the_salt_of_an_adapter_that_was_swapped(dry_run):
    await turn(dry_run, CHAT, TURNS[:1], model="adapter")
    dry_run.use_adapters({"adapter": LoadedAdapter("/adapter", "new-digest")})
    [call] = (await turn(dry_run, CHAT, TURNS, model="adapter")).calls
    assert call.prompt.salt.startswith("new-digest")


@each_chat_route
async def test_a_chat_with_images_is_parsed_only_where_it_is_new(vision, path):
    def showing(url):
        parts = {
            CHAT: {"type": "image_url", "image_url": {"url": url}},
            MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
            RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        }
        return {"role": "user", "content": [parts[path]]}

    messages = [showing("first"), *numbered(30), showing("second"), showing("third"), *numbered(30)]
    await turn(vision, path, messages)
    work = await turn(vision, path, [*messages, QUESTION])
    assert [image.url for image in work.calls[0].images] == ["first", "second", "third"]
    assert work.app_runs == 0
    assert work.parsed_messages <= SEGMENT_MESSAGES + 2
    assert (await turn(vision, path, [*messages, showing("one too many")])).calls == []


def test_a_next_turns_images_are_put_into_its_tokens_once(vision):
    sizer = vision.sizer
    marks = vision._tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|>")
    start = [1, 2, *marks, 3, *marks]
    placeholders = [sizer.usual] * 2
    turns = [("a", start), ("a", [*start, 4, 5]), ("b", start), ("a", [9, *start]), ("a", [9, *start, 6])]
    expanded_anew = []
    for source, tokens in turns:
        with patch.object(image_expansions, "expand_placeholders", wraps=expand_placeholders) as anew:
            expanded, spans = sizer.expansions.expand(array("I", tokens), placeholders, source)
        assert (expanded.tolist(), spans) == expand_placeholders(sizer.processor, tokens, placeholders)
        expanded_anew.append(anew.called)
    assert expanded_anew == [True, False, True, True, False]


def test_the_quicker_sandbox_reads_and_refuses_what_jinjas_does():
    speed_up_sandbox()

    def render(template):
        return ImmutableSandboxedEnvironment().from_string(template).render(m={"role": "user", "items": 1, "_own": 2})

    for _ in range(2):  # the second time, from remembered verdicts
        assert render("{{ m.role }} {{ m._own }} {{ m.gone is defined }} {{ m.items() | length }}") == "user 2 False 3"
        for unsafe in ("m.pop('role')", "m.__class__.__mro__", "[1].append(2)", "m.get.__self__.clear()"):
            with pytest.raises(SecurityError):
                render("{{ " + unsafe + " }}")
