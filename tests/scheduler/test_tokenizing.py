"""The router's ids, from its cache of pieces, against vLLM's own for real tokenizers."""

import json
import random
import shutil
from array import array

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer
from vllm.utils.hashing import sha256_cbor

from cluster.cli.tiny_model import CHAT_TEMPLATE
from cluster.prefix.keys import Prompt, prompt_keys
from cluster.prefix.layout import Scheme
from cluster.router.tokenize import dry_run
from cluster.router.tokenize.hashes import Hashes
from cluster.router.tokenize.text_pieces import TextPieces, cutting_tokens
from tests.support.prompts import mixed_prompts

OF_SPECIALS = "{% for m in messages %}{{ bos_token or cls_token }} {{ m.role }}:{{ m.content }} {{ eos_token or sep_token }}\n{% endfor %}"  # noqa: E501
TOKENIZERS = {  # byte-level BPE three ways, Unigram with and without a start token, and WordPiece
    "HuggingFaceTB/SmolLM2-135M-Instruct": None,
    "openai-community/gpt2": OF_SPECIALS,
    "FacebookAI/roberta-base": OF_SPECIALS,
    "google-t5/t5-small": OF_SPECIALS,
    "FacebookAI/xlm-roberta-base": OF_SPECIALS,
    "google-bert/bert-base-uncased": OF_SPECIALS,
    "bytes": CHAT_TEMPLATE,
}
SCRAPS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "a",
    "the",
    "ing",
    "'s",
    "<",
    "|",
    ">",
    "<|",
    "</",
    "1",
    "23",
    "é",
    "e\u0301",
    "\u0301",
]
SCRAPS += ["日本", "😀", "\u00a0", "\u200b", "İ", "▁", "\r\n", "\0", "[", "A long sentence with words. " * 30]


def text_of(rng, specials):
    scraps = SCRAPS + [part for each in specials for part in (each, each, each[:-1], each[1:], each.upper())]
    return "".join(rng.choices(scraps, k=rng.randint(0, 12)))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * ("bert" in name or "gpt2" in name)) for name in TOKENIZERS]
)
async def test_the_ids_of_every_turn_equal_vllms_own(name, tiny_model, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("attention") if name == "bytes" else name)
    tokenizer.chat_template, tokenizer.model_max_length = TOKENIZERS[name] or tokenizer.chat_template, 16384
    tokenizer.save_pretrained(tmp_path)
    config = json.loads(open(shutil.copy(f"{tiny_model('attention')}/config.json", tmp_path)).read())  # noqa: SIM115
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": len(tokenizer)}))
    ours = await dry_run.DryRun.load(str(tmp_path), [], ("generate",), 4000)
    monkeypatch.setattr(dry_run, "plain_backend", lambda renderer: None)
    stock = await dry_run.DryRun.load(str(tmp_path), [], ("generate",), 4000)
    rng, messages, handed = random.Random(name), [], 0
    specials = tokenizer.all_special_tokens[:6]
    for turn in range(150):
        messages = [*messages[: rng.choice([99, 99, 99, 2])], {"role": "user", "content": text_of(rng, specials)}]
        options = rng.choice([{}] * 5 + [{"add_special_tokens": turn % 2 == 0}, {"truncate_prompt_tokens": 9}])
        path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": 1} | options
        if turn % 4 == 0:
            path, body = "/v1/completions", {"prompt": text_of(rng, specials) + text_of(rng, specials)} | options
        found, expected = [await each.calls(path, json.dumps(body).encode()) for each in (ours, stock)]
        assert [list(call.prompt.tokens) for call in found] == [call.prompt.tokens for call in expected]
        handed += any(call.text_digest for call in found)
    assert handed > 100 and ours.tokenizer and not stock.tokenizer


class Counting:
    def __init__(self, backend):
        self.backend, self.texts = backend, []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode(self, text, **options):
        self.texts.append(text)
        return self.backend.encode(text, **options)


async def test_only_new_pieces_are_tokenized_for_each_tenant_within_a_bound(tiny_model):
    backend = Counting(AutoTokenizer.from_pretrained(tiny_model("attention")).backend_tokenizer)
    pieces, start = TextPieces(backend, max_bytes=10_000), "<|im_start|>one<|im_end|>"
    for tenant, end in (("a", "x"), ("a", "y"), ("b", "y")):
        backend.texts.clear()
        await pieces.tokenize(start + end, False, tenant)
        assert ("<|im_start|>one" in backend.texts) == ((tenant, end) != ("a", "y"))
    for number in range(100):
        await pieces.tokenize(f"{start}{number}", False, None)
    assert len(pieces._known) < 25


def token(text, **options):
    return AddedToken(text, **{"normalized": False} | options)


@pytest.mark.parametrize(
    ("added", "cuts"),
    [
        ([token("<a>"), token("<b>", rstrip=True)], ["<a>", "<b>"]),
        ([token("<a>", lstrip=True), token("<b>", normalized=True), token(" c")], []),
        ([token("<a>"), token("x<a>y"), token("<b>"), token("z<b")], ["x<a>y", "z<b"]),
        ([token("<a>"), token("b", single_word=True)], []),
    ],
)
def test_a_text_is_cut_only_where_nothing_before_can_matter(added, cuts):
    assert cutting_tokens(added) == cuts


@pytest.mark.parametrize("scheme", [Scheme(16, b"r"), Scheme(48, b"r", 3), Scheme(784, b"r", tagged=False)])
def test_remembered_hashes_equal_fresh_ones_and_are_bounded(scheme):
    digested = []
    hashes = Hashes(lambda value: digested.append(1) or sha256_cbor(value), max_stretches=50)
    for turn, (tokens, salt) in enumerate(mixed_prompts(0, 150, 512)):
        prompt = Prompt(array("I", tokens), salt, ("name", "path") if turn % 7 == 0 else None)
        assert hashes.keys(prompt, scheme) == prompt_keys(prompt, scheme, sha256_cbor)
        assert hashes.marks(prompt, 0) == Hashes(None).marks(prompt, 0)
        digested.clear()
        hashes.keys(prompt, scheme)
        assert len(digested) * scheme.unit_tokens <= 512
    assert len(hashes._keys) == len(hashes._marks) == 50
