import random

from scripts.chat_workload import VOCABULARY

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
rng = random.Random(0)


def message(role, words):
    return {"role": role, "content": " ".join(rng.choices(VOCABULARY, k=words))}


def chat(words, words_a_message=400):
    """A word is about a token."""
    return [
        message(role, words_a_message) for _ in range(words // words_a_message // 2) for role in ("user", "assistant")
    ]


def next_turn(messages):
    messages += [message("assistant", 10)] * (messages[-1]["role"] == "user") + [message("user", 10)]
    return messages


def show(name, ours, theirs, unit):
    print(f"{name:<66}{ours:9.2f} against {theirs:8.2f} {unit:<4}: {ours / theirs:5.2f}x", flush=True)
