"""The router's dry run through vLLM's API app. test_other_release.py runs this on the other release."""

import asyncio
import gc
import json
import logging
import socket
import weakref
from unittest.mock import AsyncMock

import pytest
import uvloop
from transformers import AutoTokenizer
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from cluster.config.chat_parsers import REASONING_RULES, TOOL_RULES, find_parser
from cluster.config.vllm_args import add_cache_defaults, parse_flags
from cluster.prefix.layout import Scheme
from cluster.protocol.pod_info import RenderSettings
from cluster.router.tokenize.anchors import Anchors
from cluster.router.tokenize.chat import probe_body, shape_of
from cluster.router.tokenize.dry_run import DryRun
from cluster.router.tokenize.renderer import Renderer
from cluster.routing.placement import CERTAIN
from tests.support.fake import eventually

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/messages": {"system": "Be brief.", "messages": CHAT[1:], "max_tokens": 5},
    "/v1/responses": {"instructions": "Be brief.", "input": "Hello"},
}


@pytest.fixture
async def calls(tiny_model):
    flags = ["--enable-lora", "--lora-modules", "adapter=/adapter", "--served-model-name", "tiny"]
    dry_run = await DryRun.load(tiny_model("attention"), flags, ("generate",), 1000)
    return lambda path, **body: dry_run.calls(path, json.dumps({"model": "tiny"} | body).encode())


MARKED = {"cache_control": {"type": "ephemeral"}}
DOCUMENT = "A long document, which ends here."


def text_parts(kind, mark):
    return [{"type": kind, "text": DOCUMENT} | mark, {"type": kind, "text": "What does it say?"}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": text_parts("text", MARKED)}]}),
        ("/v1/messages", {"system": text_parts("text", MARKED), "messages": CHAT[1:]}),
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": text_parts("text", MARKED)}, CHAT[1]]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": DOCUMENT} | MARKED, *CHAT[1:]]}),
        (
            "/v1/responses",
            {
                "input": [
                    {
                        "role": "user",
                        "content": text_parts("input_text", {"prompt_cache_breakpoint": {"mode": "explicit"}}),
                    }
                ]
            },
        ),
    ],
)
async def test_a_clients_breakpoint_is_a_place_for_a_checkpoint(tiny_model, path, body):
    dry_run = await DryRun.load(tiny_model("attention"), ["--served-model-name", "tiny"], ("generate",), 1000)
    body = {"model": "tiny", "max_tokens": 1} | body
    [call] = await dry_run.calls(path, json.dumps(body).encode())
    anchors = await dry_run.anchors.find(path, body, shape_of(body, 1000, None), call.prompt.tokens, None)
    decode = AutoTokenizer.from_pretrained(tiny_model("attention")).decode
    before = [decode(list(call.prompt.tokens[:position])) for position, chance in anchors if chance == CERTAIN]
    assert any(DOCUMENT in text and "What" not in text and "Hello" not in text for text in before)


async def test_an_agent_that_marks_the_end_of_each_turn_costs_no_further_rendering():
    async def calls(path, raw, tenant, fields):
        rendered.append(raw)
        return []

    anchors, messages, rendered = Anchors(calls), [], []
    for turn in range(10):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}
        system = [header, {"type": "text", "text": "Be brief."} | MARKED]
        messages += [{"role": "user", "content": [{"type": "text", "text": f"Turn {turn}"} | MARKED]}]
        body = {"system": system, "messages": messages}
        rendered.clear()
        await anchors.find("/v1/messages", body, shape_of(body, 1000, None), [], None)
        assert turn < 3 or rendered == []
        messages += [{"role": "assistant", "content": "Yes."}]


async def test_a_template_that_takes_back_the_start_of_its_answer_is_tried_only_once(tiny_model):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: <think>"
    dry_run = await DryRun.load(tiny_model("attention"), ["--chat-template", template], ("generate",), 1000)
    trials = AsyncMock(wraps=dry_run.calls)
    anchors, messages, path = Anchors(trials), CHAT, "/v1/chat/completions"
    for turn in range(5):
        body = {"messages": messages}
        [call] = await dry_run.calls(path, json.dumps(body).encode())
        trials.reset_mock()
        found = await anchors.find(path, body, shape_of(body, 1000, None), call.prompt.tokens, None)
        assert found[-1] == (len(call.prompt.tokens) - len("<think>") - 1, CERTAIN)
        assert trials.called == (turn == 0)
        messages = [*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"Turn {turn}"}]


async def test_all_three_chat_apis_give_the_templates_tokens(calls, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("attention"))
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for path, body in BODIES.items():
        for stream in (False, True):
            [call] = await calls(path, **body, stream=stream, cache_salt="salt")
            assert (list(call.prompt.tokens), call.prompt.salt, call.reads_cache) == (expected, "salt", True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dry_run_ends_and_frees_its_prompts_without_the_garbage_collector(calls, stream):
    async def render_and_wait():
        prompts = []
        for path, body in (BODIES | {"/v1/completions": {"prompt": ["one", "two"]}}).items():
            prompts += [weakref.ref(call.prompt) for call in await calls(path, **body, stream=stream)]
        assert len(prompts) == 5
        await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})
        await eventually(lambda: all(prompt() is None for prompt in prompts))

    gc.disable()
    try:
        uvloop.run(render_and_wait())  # the renderer's loop; asyncio's own keeps a cancelled timer's context
    finally:
        gc.enable()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_dry_run_ends_although_its_client_has_left(calls, stream):
    for path, body in BODIES.items():
        rendering = asyncio.create_task(calls(path, **body, stream=stream))
        await asyncio.sleep(0)
        assert rendering.cancel()
        await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_our_warnings_are_still_logged_once_vllms_api_is_loaded(calls):
    assert logging.getLogger("cluster.index.publisher").isEnabledFor(logging.WARNING)


async def test_batches_adapters_and_implied_skipping_are_seen(calls):
    batch = await calls("/v1/completions", prompt=[[1, 2], [3]], model="adapter")
    assert [(list(call.prompt.tokens), call.prompt.lora) for call in batch] == [
        ([1, 2], ("adapter", "/adapter")),
        ([3], ("adapter", "/adapter")),
    ]
    reading = [
        *await calls("/v1/completions", prompt="a", echo=True),
        *await calls("/v1/completions", prompt="a", echo=True, logprobs=1),
        *await calls("/v1/completions", prompt="a", prompt_logprobs=0),
        *await calls("/v1/chat/completions", messages=CHAT, echo=True),
    ]
    assert [call.reads_cache for call in reading] == [True, False, False, False]


async def test_a_request_that_the_engine_would_refuse_gives_no_prompt(calls):
    assert await calls("/v1/completions", prompt="a", model="other") == []
    assert await calls("/v1/completions", prompt="a" * 2000) == []
    assert await calls("/v1/chat/completions", messages="no list") == []


async def test_media_is_never_fetched_and_keys_stop_before_it(tiny_model):
    renderer, scheme = Renderer(), Scheme(4, b"root")
    render_settings = RenderSettings(tiny_model("attention"))
    await renderer.preload()
    await renderer.load(render_settings, ("generate",), 1000)

    async def render(*parts):
        body = {"messages": [CHAT[0], {"role": "user", "content": [{"type": "text", "text": "Look:"}, *parts]}]}
        return await renderer.render(render_settings, "/v1/chat/completions", json.dumps(body).encode(), body, [scheme])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        with_image, text_only = await render({"type": "image_url", "image_url": {"url": url}}), await render()
        with pytest.raises(BlockingIOError):
            listener.accept()
    keys = with_image.prompts[0].keys[scheme]
    assert with_image.media_hash and text_only.media_hash is None
    assert len(keys) == len("_system\nBe brief._\n_user\nLook:\n") // 4
    assert keys[:-1] == text_only.prompts[0].keys[scheme][: len(keys) - 1]


@pytest.mark.parametrize(
    ("kind", "flags", "unit"),
    [
        ("gdn", [], 16),
        ("gdn", ["--prefix-match-unit", "64"], 64),
        ("gdn", ["--no-enable-prefix-caching"], None),
        ("attention", [], None),
    ],
)
def test_only_a_hybrid_gets_the_fine_unit_and_the_operators_own_wins(tiny_model, kind, flags, unit):
    args, model_config = parse_flags(tiny_model(kind), flags)
    add_cache_defaults(args, model_config, fine_unit=True)
    assert args.prefix_match_unit == unit


def test_the_operators_parser_flags_win_over_the_default(tiny_model):
    def chosen(*flags):
        args, _ = parse_flags(tiny_model("attention"), list(flags))
        return args.tool_call_parser, args.enable_auto_tool_choice

    assert chosen() == ("hermes", True)
    assert chosen("--tool-call-parser", "pythonic") == ("pythonic", True)
    assert chosen("--no-enable-auto-tool-choice") == (None, False)


def test_every_default_parser_exists_in_vllm():
    assert {parser for _, _, parser in TOOL_RULES} <= set(ToolParserManager.list_registered())
    assert {parser for _, _, parser in REASONING_RULES} <= set(ReasoningParserManager.list_registered())


@pytest.mark.parametrize(
    ("model_type", "template", "parsers"),
    [
        ("qwen3_5", "<tool_call><function=f><parameter=p> <think> enable_thinking", ("qwen3_coder", "qwen3")),
        ("qwen3_moe", '<tool_call>{"arguments": 1} <think> enable_thinking', ("hermes", "qwen3")),
        ("qwen3_next", r'"<tool_call>\n{\"name\": <function-name>, \"arguments\": <args>}"', ("hermes", None)),
        ("granitemoehybrid", '<tools></tools><tool_call>{"arguments": 1}', ("granite4", None)),
        ("llama", "<|im_start|>", (None, None)),
    ],
)
def test_a_family_is_known_by_its_type_and_its_template(model_type, template, parsers):
    assert tuple(find_parser(rules, model_type, template) for rules in (TOOL_RULES, REASONING_RULES)) == parsers


@pytest.mark.parametrize(
    ("path", "role"),
    [("/v1/messages", "system"), ("/v1/chat/completions", "developer"), ("/v1/responses", "developer")],
)
async def test_merged_reminders_are_noticed_and_the_opt_in_template_leaves_them_in_place(tiny_model, path, role):
    strict = "{% for m in messages %}{{ refuse() if m.role == 'system' and loop.index0 else m.content }}{% endfor %}"
    renderer, plain = Renderer(), {"messages": CHAT, "max_tokens": 1}
    await renderer.preload()
    found = []
    for flags in ((), ("--keep-system-messages",)):
        await renderer.load(
            render_settings := RenderSettings(tiny_model("attention"), ("--chat-template", strict, *flags)),
            ("generate",),
            1000,
        )
        raw = probe_body(path, render_settings.model, role, "A reminder.")
        rendering = await renderer.render(render_settings, path, raw, json.loads(raw), [])
        [call] = await renderer.dry_runs[render_settings].calls("/v1/chat/completions", json.dumps(plain).encode())
        found.append((len(rendering.prompts), rendering.merges_reminders, call.prompt.tokens))
    assert found == [(1, True, call.prompt.tokens), (1, False, call.prompt.tokens)]
