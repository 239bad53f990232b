"""A seeded stream of prompts that relate to each other in the ways that matter to a prefix cache."""

import random


def tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def mixed_prompts(seed, count, block, longest_blocks=6):
    """Yields (tokens, salt): new prompts, repeats, extensions, branches, edits and salted copies."""
    rng = random.Random(seed)

    def length(most):
        """Half of the time on, or next to, a block edge."""
        at_edge = rng.randint(0, most // block) * block + rng.choice([-1, 0, 0, 1, 16])
        return max(1, min(most, at_edge if rng.random() < 0.5 else rng.randint(1, most)))

    def fresh(count):
        return rng.choices(range(256), k=count)

    longest, earlier = longest_blocks * block, []
    for _ in range(count):
        action = rng.choice(["new", "repeat", "extend", "extend", "branch", "branch", "edit", "salt"])
        prompt, salt = rng.choice(earlier[-8:] if rng.random() < 0.7 else earlier) if earlier else ([], None)
        if action == "new" or not prompt:
            prompt, salt = fresh(length(longest * 2 // 3)), None
        elif action == "extend":
            prompt = (prompt + fresh(length(2 * block)))[:longest]
        elif action == "branch":
            prompt = (prompt[: length(len(prompt))] + fresh(length(block) - 1))[:longest]
        elif action == "edit":
            place = length(len(prompt)) - 1
            prompt = [*prompt[:place], (prompt[place] + 1) % 256, *prompt[place + 1 :]]
        elif action == "salt":
            salt = rng.choice([None, "one", "two"])
        earlier.append((prompt, salt))
        yield prompt, salt
