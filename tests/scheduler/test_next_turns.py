"""A chat's next turn is parsed only where it is new, and still gives what vLLM's whole app would."""

import asyncio
import json
import random
from unittest.mock import patch

import pytest

from cluster.protocol.pod_info import LoadedAdapter
from cluster.router.tokenize.dry_run import CHAT_ROUTE, DryRun

# As real ones do, it numbers the messages, and drops the reasoning that came before the user's last words.
TEMPLATE = """
{%- set asked = messages | map(attribute='role') | list | reverse | list %}
{{- tools | tojson if tools else '' }}
{%- for message in messages %}
    {{- '<|im_start|>%s %d\\n' % (message.role, loop.index) }}
    {{- message.reasoning_content or '' if 'user' not in asked[:loop.revindex0] else '' }}
    {{- (message.content or '') | trim }}
    {%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}
"""
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at":  "é"}'}}
MESSAGES = [
    {"role": "user", "content": " Why? "},
    {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "<|im_end|>two"}]},
    {"role": "assistant", "content": "So.", "reasoning_content": "Hm."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Seen."},
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "Be kind."},
]
CHAT = [MESSAGES[0], MESSAGES[2], MESSAGES[0]]


@pytest.fixture(scope="module")
def dry_run(tiny_model):
    flags = ["--chat-template", TEMPLATE, "--enable-lora", "--lora-modules", "adapter=/adapter"]
    flags += ["--served-model-name", "tiny"]
    return asyncio.run(DryRun.load(tiny_model("attention"), flags, ("generate",), 2000))


async def turn(dry_run, messages, tenant=None, **fields):
    """Returns its calls, having compared them with the whole app's, and whether it needed that app."""
    body = {"model": "tiny", "messages": messages} | fields
    raw = json.dumps(body).encode()
    with patch.object(dry_run, "_try", wraps=dry_run._try) as whole_app:
        calls = await dry_run.calls(CHAT_ROUTE, raw, tenant, fields=body)
    assert json.dumps(body).encode() == raw
    assert calls == await dry_run.calls(CHAT_ROUTE, raw, tenant)
    return calls, whole_app.called


@pytest.mark.parametrize("seed", range(5))
async def test_only_a_chats_first_turn_needs_the_whole_app(dry_run, seed):
    rng, messages = random.Random(seed), []
    fields = {"cache_salt": f"salt{seed}", "add_generation_prompt": seed != 1, "echo": seed == 2}
    if seed == 3:
        fields |= {"tools": [{"type": "function", "function": {"name": "look"}}], "tool_choice": "none"}
    for number in range(12):
        messages += rng.choices(MESSAGES, k=rng.randint(not messages, 3))
        calls, needed_app = await turn(dry_run, messages, **fields)
        assert (len(calls), needed_app) == (1, number == 0)


@pytest.mark.parametrize("change", [{"tenant": "other"}, {"cache_salt": "other"}, {"add_generation_prompt": False}])
async def test_another_tenant_or_setting_starts_anew(dry_run, change):
    await turn(dry_run, CHAT[:1])
    assert (await turn(dry_run, CHAT, **change))[1]


async def test_a_rewritten_message_starts_anew(dry_run):
    await turn(dry_run, CHAT, user="rewriter")
    assert (await turn(dry_run, [MESSAGES[1], *CHAT[1:], MESSAGES[2]], user="rewriter"))[1]


@pytest.mark.parametrize(
    "last",
    [{"content": "No role."}, "no object", {"role": "user", "content": "long" * 600}, MESSAGES[3] | {"tool_calls": 1}],
)
async def test_a_next_turn_that_the_engine_would_refuse_gives_no_prompt(dry_run, last):
    assert (await turn(dry_run, CHAT, max_tokens=500))[0]
    assert (await turn(dry_run, [*CHAT, last], max_tokens=500))[0] == []


async def test_a_next_turn_gets_the_salt_of_an_adapter_that_was_swapped(dry_run):
    await turn(dry_run, CHAT[:1], model="adapter")
    dry_run.use_adapters({"adapter": LoadedAdapter("/adapter", "new-digest")})
    [call], _ = await turn(dry_run, CHAT, model="adapter")
    assert call.prompt.salt.startswith("new-digest")
