"""Seeded chats for any endpoint that vLLM backs, and the prefill that it could have spared.

    python scripts/chat_workload.py URL MODEL [--seed N]

Three clients play twelve chats of five turns. Each chat belongs to one of three applications, each with its own system
prompt: one only goes on, one lets its users edit and resend, and one ends each prompt with a note that is then dropped.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from os.path import commonprefix
from statistics import fmean

import httpx

VOCABULARY = "river stone light field table window garden market letter music paper road summer train island".split()  # noqa: SIM905
SYSTEM_WORDS = {"going on": 900, "editing": 1400, "noting": 2000}


def prompts_of(rng, habit, system):
    def says(role, fewest, most):
        return {"role": role, "content": " ".join(rng.choice(VOCABULARY) for _ in range(rng.randint(fewest, most)))}

    prompts = []
    asked = [system, says("user", 40, 300)]
    for turn in range(5):
        prompts.append(asked + [says("user", 20, 40)] * (habit == "noting"))
        move = rng.randrange(3) if habit == "editing" and turn else 0
        if move < 2:  # or else it is sent again as it is
            asked = [*(asked[:-1] if move else [*asked, says("assistant", 40, 200)]), says("user", 40, 300)]
    return prompts


def main(url, model, seed):
    rng = random.Random(seed)
    chats = []
    answers = []
    for habit, words in SYSTEM_WORDS.items():
        system = {"role": "system", "content": " ".join(rng.choices(VOCABULARY, k=words))}
        chats += [prompts_of(rng, habit, system) for _ in range(4)]

    def play(prompts):
        for messages in prompts:
            sent_at = time.monotonic()
            settings = {"max_tokens": 4, "temperature": 0, "return_token_ids": True}
            reply = http.post("/v1/chat/completions", json={"model": model, "messages": messages} | settings)
            answers.append((sent_at, time.monotonic() - sent_at, reply.raise_for_status().json()))

    with httpx.Client(base_url=url, timeout=300, trust_env=False) as http, ThreadPoolExecutor(3) as clients:
        list(clients.map(play, rng.sample(chats, len(chats))))
    avoidable = 0
    earlier = [[]]
    for _, _, answer in sorted(answers, key=lambda each: each[0]):
        avoidable += max(len(commonprefix([answer["prompt_token_ids"][:-1], each])) for each in earlier)  # noqa: RUF071
        avoidable -= (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        earlier.append(answer["prompt_token_ids"])
    print(json.dumps({"avoidable_tokens": avoidable, "latency_mean_s": fmean(each[1] for each in answers)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
