"""The router's ids, from its cache of pieces, against vLLM's own for real tokenizers."""

import json
import random
import shutil
from array import array

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from vllm.utils.hashing import sha256_cbor

from cluster.cli.tiny_model import CHAT_TEMPLATE
from cluster.prefix.keys import Prompt, prompt_keys
from cluster.prefix.layout import Scheme
from cluster.router.tokenize import dry_run, no_engine, text_pieces
from cluster.router.tokenize.hashes import Hashes
from cluster.router.tokenize.text_pieces import TextPieces, cutting_tokens, keeps_words_apart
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
SCRAPS += ["some words", " the end", "it is "]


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
    monkeypatch.setattr(text_pieces, "PIECE_CHARACTERS", 3)
    ours = await dry_run.DryRun.load(str(tmp_path), [], ("generate",), 4000)
    monkeypatch.setattr(no_engine, "plain_backend", lambda renderer: None)
    stock = await dry_run.DryRun.load(str(tmp_path), [], ("generate",), 4000)
    rng, messages, handed = random.Random(name), [], 0
    specials = tokenizer.all_special_tokens[:6]
    for turn in range(150):
        messages = [*messages[: rng.choice([99, 99, 99, 2])], {"role": "user", "content": text_of(rng, specials)}]
        options = rng.choice([{}] * 5 + [{"add_special_tokens": turn % 2 == 0}, {"truncate_prompt_tokens": 9}])
        path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": 1} | options
        if turn % 4 == 0:
            path, body = "/v1/completions", {"prompt": text_of(rng, specials) + text_of(rng, specials)} | options
        if turn % 4 == 1:
            path, body = rng.choice([("/v1/responses", {"input": messages}), ("/v1/messages", body)])
            body = body | {"model": str(tmp_path)}
        found = await ours.calls(path, json.dumps(body).encode(), fields=body)
        expected = await stock.calls(path, json.dumps(body).encode())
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

    def encode_batch_fast(self, texts, **options):
        self.texts += texts
        return self.backend.encode_batch_fast(texts, **options)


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


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
async def test_only_the_end_of_a_plain_text_that_grows_is_tokenized_for_its_tenant(name):
    backend = Counting(AutoTokenizer.from_pretrained(name).backend_tokenizer)
    pieces = TextPieces(backend)
    text = "".join(f"This is line {number} of many.\n" for number in range(4000))
    characters = []
    for tenant, end in (("a", "So"), ("a", "So it goes on."), ("b", "So it goes on.")):
        backend.texts.clear()
        ids = await pieces.tokenize(text + end, True, tenant)
        assert ids.tolist() == backend.backend.encode(text + end).ids
        characters.append(sum(map(len, backend.texts)))
    assert characters[1] < text_pieces.PIECE_CHARACTERS + 100 and characters[2] > len(text)


@pytest.mark.parametrize(
    ("change", "is_cut"),
    [
        (lambda tokenizer: None, True),
        (lambda tokenizer: tokenizer.add_tokens(["z q"]), False),
        (lambda tokenizer: tokenizer.add_tokens([token("<end", rstrip=True)]), False),
        (lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Prepend("x")), False),
        (lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Strip()), False),
    ],
)
def test_a_text_is_cut_between_words_only_if_its_tokenizer_keeps_them_apart(change, is_cut):
    alphabet = {character: number for number, character in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    change(tokenizer)
    assert keeps_words_apart(tokenizer) == is_cut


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
