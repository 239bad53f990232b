"""Seeded sessions of a chat or of a coding agent, and the body of each turn in each API.

The text is the source of Python's standard library. An agent has a system prompt and tools, and each of its steps has
reasoning, a call and a result. As Claude Code does, it marks its last message for caching, and numbers its requests in
the system prompt.
"""

import json
import random
import sysconfig
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tests.support.pictures import data_url, picture

CHARACTERS_A_TOKEN = 3.7  # of this text
STEP_TOKENS = 1000
STEPS_A_QUESTION = 8  # of an agent
TOOL_TOKENS = 400
TOOLS_SHARE = 0.1  # of the prompt
SYSTEM_SHARE = 0.05
TOKENS_AN_IMAGE = 10_000
ANSWER_TOKENS = 2
VOCABULARY_TOKENS = 49_000


@cache
def _source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text() for file in files)


def text(rng, tokens):
    characters = int(tokens * CHARACTERS_A_TOKEN)
    start = rng.randrange(len(_source()) - characters)
    return _source()[start : start + characters]


@dataclass
class Step:
    """What the model said, and what came back: a tool's result, the user's words, or both."""

    answer: str = ""
    reasoning: str = ""
    call_id: str = ""
    arguments: dict | None = None
    result: str = ""
    question: str = ""
    image_url: str = ""


class Session:
    def __init__(self, seed, tokens, tools=False, images=False, token_ids=False):
        self._token_ids = token_ids
        self._rng = random.Random(seed)
        self._requests = 0
        self.system = text(self._rng, SYSTEM_SHARE * tokens)
        self.tools = [self._tool(number) for number in range(round(tools * TOOLS_SHARE * tokens / TOOL_TOKENS))]
        self.steps = [Step(question=text(self._rng, 100))]
        for _ in range(round(tokens * (1 - SYSTEM_SHARE - tools * TOOLS_SHARE) / STEP_TOKENS)):
            self.go_on()
        if images:
            asking = [step for step in self.steps if step.question]
            for step in self._rng.sample(asking, max(tokens // TOKENS_AN_IMAGE, 1)):
                step.image_url = data_url(picture(self._rng.random(), (320, 240)))

    def go_on(self, tokens=STEP_TOKENS):
        rng = self._rng
        if not self.tools:
            return self.steps.append(Step(text(rng, 0.6 * tokens), question=text(rng, 0.4 * tokens)))
        arguments = {"field_0": text(rng, 10), "field_1": text(rng, 50)}
        step = Step(text(rng, 40), text(rng, 60), f"call_{rng.getrandbits(64):x}", arguments, text(rng, 0.83 * tokens))
        if len(self.steps) % STEPS_A_QUESTION == 0:
            step.question = text(rng, 50)
        self.steps.append(step)

    def edit(self):
        """It shortens a message in the middle, as an agent does with old results."""
        place = len(self.steps) // 2
        field = "result" if self.tools else "question"
        self.steps[place] = replace(self.steps[place], **{field: text(self._rng, 10)})

    def body(self, path):
        self._requests += 1
        writers = {"chat": self._chat, "completions": self._completion}
        writers |= {"messages": self._messages, "responses": self._responses}
        return writers[path.split("/")[2]]()

    def _tool(self, number):
        fields = {f"field_{each}": {"type": "string", "description": text(self._rng, 20)} for each in range(5)}
        schema = {"type": "object", "properties": fields, "required": ["field_0"]}
        return {"name": f"tool_{number}", "description": text(self._rng, 180), "parameters": schema}

    def _completion(self):
        turns = (f"{step.answer}\nUser: {step.question}\nAssistant: " for step in self.steps)
        prompt = self.system + "".join(turns)
        if self._token_ids:
            starts = (int(place * CHARACTERS_A_TOKEN) for place in range(int(len(prompt) / CHARACTERS_A_TOKEN)))
            prompt = [zlib.crc32(prompt[start : start + 3].encode()) % VOCABULARY_TOKENS for start in starts]
        return {"prompt": prompt, "max_tokens": ANSWER_TOKENS}

    def _chat(self):
        messages = [{"role": "system", "content": self.system}]
        for step in self.steps:
            if step.call_id:
                function = {"name": "tool_0", "arguments": json.dumps(step.arguments)}
                calls = [{"id": step.call_id, "type": "function", "function": function}]
                answer = {"content": step.answer, "reasoning": step.reasoning, "tool_calls": calls}
                messages.append({"role": "assistant"} | answer)
                messages.append({"role": "tool", "tool_call_id": step.call_id, "content": step.result})
            elif step.answer:
                messages.append({"role": "assistant", "content": step.answer})
            if step.image_url:
                image = {"type": "image_url", "image_url": {"url": step.image_url}}
                messages.append({"role": "user", "content": [image, {"type": "text", "text": step.question}]})
            elif step.question:
                messages.append({"role": "user", "content": step.question})
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {"messages": messages, "max_tokens": ANSWER_TOKENS} | ({"tools": tools} if tools else {})

    def _messages(self):
        messages = []
        for step in self.steps:
            said = [{"type": "text", "text": step.answer}]
            heard = []
            if step.call_id:
                said.insert(0, {"type": "thinking", "thinking": step.reasoning, "signature": step.call_id})
                said.append({"type": "tool_use", "id": step.call_id, "name": "tool_0", "input": step.arguments})
                heard.append({"type": "tool_result", "tool_use_id": step.call_id, "content": step.result})
            if step.image_url:
                source = {"type": "base64", "media_type": "image/png", "data": step.image_url.partition(",")[2]}
                heard.append({"type": "image", "source": source})
            if step.question:
                heard.append({"type": "text", "text": step.question})
            if step.answer:
                messages.append({"role": "assistant", "content": said})
            messages.append({"role": "user", "content": heard})
        body = {"system": self.system, "messages": messages, "max_tokens": ANSWER_TOKENS}
        if self.tools:
            mark = {"cache_control": {"type": "ephemeral"}}
            messages[-1]["content"][-1] |= mark
            header = {"type": "text", "text": f"x-anthropic-billing-header: cch={self._requests};"}
            body["system"] = [header, {"type": "text", "text": self.system} | mark]
            body["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in self.tools
            ]
        return body

    def _responses(self):
        items = []
        for step in self.steps:
            if step.reasoning:
                thought = [{"type": "reasoning_text", "text": step.reasoning}]
                items.append({"type": "reasoning", "summary": [], "content": thought})
            if step.answer:
                said = [{"type": "output_text", "text": step.answer}]
                items.append({"type": "message", "role": "assistant", "content": said})
            if step.call_id:
                call = {"call_id": step.call_id, "name": "tool_0", "arguments": json.dumps(step.arguments)}
                items.append({"type": "function_call"} | call)
                items.append({"type": "function_call_output", "call_id": step.call_id, "output": step.result})
            if step.question:
                heard = [{"type": "input_text", "text": step.question}]
                if step.image_url:
                    heard.insert(0, {"type": "input_image", "image_url": step.image_url, "detail": "auto"})
                items.append({"type": "message", "role": "user", "content": heard})
        tools = [{"type": "function"} | tool for tool in self.tools]
        return {"instructions": self.system, "input": items, "tools": tools, "max_output_tokens": ANSWER_TOKENS}
