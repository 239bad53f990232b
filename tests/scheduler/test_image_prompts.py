"""A router's view of chats with images, held to what vLLM's own renderer gives a pod's engine."""

import asyncio
import base64
import json
import struct
import zlib
from copy import copy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageFile
from vllm import platforms
from vllm.config import DeviceConfig, VllmConfig
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.renderers import ChatParams
from vllm.renderers.registry import renderer_from_config
from vllm.utils.async_utils import make_async
from vllm.utils.hashing import sha256_cbor

from cluster.config.vllm_args import parse_flags
from cluster.pod.front import current_request
from cluster.pod.media import name_media_by_tenant, report_images
from cluster.pod.tracker import TrackedRequest
from cluster.prefix.keys import Media, Prompt, prompt_keys, tenants_salt
from cluster.prefix.layout import Scheme
from cluster.protocol.hints import Hints, SchedulerHints
from cluster.protocol.pod_info import RenderSettings
from cluster.router.tokenize import dry_run  # noqa: F401  (it gives a GPU build the CPU platform)
from cluster.router.tokenize.renderer import Renderer
from tests.support.pictures import answered, by_url, data_url, picture, picture_server, user
from tests.support.scheduler import IS_030

pytestmark = pytest.mark.long

CHAT, SCHEME, CONTEXT = "/v1/chat/completions", Scheme(4, b"root"), 8192
CAT, DOG = picture("cat"), picture("dog", (300, 500))


class Router:
    def __init__(self, model):
        flags = () if IS_030 else ("--trust-request-mm-kwargs",)
        self.renderer, self.settings = Renderer(), RenderSettings(model, flags)

    async def load(self):
        await self.renderer.preload()
        await self.renderer.load(self.settings, ("generate",), CONTEXT)

    async def render(self, messages=None, path=CHAT, tenant=None, **body):
        body |= {"model": self.settings.model} | ({"messages": messages} if messages else {})
        return await self.renderer.render(self.settings, path, json.dumps(body).encode(), body, [SCHEME], tenant)


class Pod:
    def __init__(self, model):
        _, model_config = parse_flags(model, ["--max-model-len", str(CONTEXT)])
        with patch.object(type(platforms.current_platform), "check_and_update_config"):
            config = VllmConfig(model_config=model_config, device_config=DeviceConfig(device="cpu"))
        self.renderer = renderer_from_config(config)
        name_media_by_tenant(self.renderer)
        report_images(self.renderer)

    async def render(self, messages, tenant=None, questions=(), pooling=False, **extras):
        """Returns the prompt that the engine would get, and the pod's reports."""
        tracked = TrackedRequest(Hints("", "", scheduler_hints=SchedulerHints(tenant=tenant), images=list(questions)))
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
        as_pooling = make_async(self.renderer.render_chat, executor=self.renderer._executor)
        token = current_request.set(tracked)
        try:
            render = as_pooling if pooling else self.renderer.render_chat_async
            _, [given] = await render([messages], params, prompt_extras=extras)
        finally:
            current_request.reset(token)
        items = zip(given["mm_placeholders"]["image"], given["mm_hashes"]["image"], strict=True)
        media = tuple(Media(span.offset, span.length, name) for span, name in items)
        return Prompt(given["prompt_token_ids"], tenants_salt(tenant, None), media=media), tracked.images


@pytest.fixture(scope="module")
def both(tiny_model):
    router = Router(tiny_model("vision"))
    with patch.object(ProcessorInputs, "get_mm_hashes", ProcessorInputs.get_mm_hashes):  # undoes the pod's patch
        yield SimpleNamespace(router=router, pod=Pod(tiny_model("vision")))


@pytest.fixture
async def router(both):
    if not both.router.renderer.dry_runs:
        await both.router.load()
    both.router.renderer._reported_images.clear()
    return both.router


@pytest.fixture
def pod(both):
    return both.pod


def agree(rendering, prompt):
    [hashed] = rendering.prompts
    same_keys = hashed.keys[SCHEME] == prompt_keys(prompt, SCHEME, sha256_cbor)
    return rendering.whole and hashed.tokens == len(prompt.tokens) and same_keys


async def serve(router, pod, messages, tenant=None, **extras):
    """Returns the router's view before the pod's report, and the engine's prompt."""
    rendering = await router.render(messages, tenant=tenant, **extras)
    prompt, reports = await pod.render(messages, tenant, rendering.images, **extras)
    router.renderer.learn_images(reports)
    return rendering, prompt


def sideways_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture("photo", (500, 200), "JPEG", exif=exif)


def claiming_size(width, height):
    """A small file whose header gives another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


@pytest.mark.parametrize(
    "parts",
    [
        ["Look:", CAT, "What is it?"],
        [CAT, DOG, CAT],
        [DOG, "and", sideways_photo()],
        [by_url(data_url(DOG), uuid="dog"), "Named."],
    ],
    ids=["one", "adjacent", "sideways", "uuid"],
)
async def test_a_chat_with_new_inline_images_gets_the_engines_tokens_and_keys(router, pod, parts):
    assert agree(*await serve(router, pod, [user(*parts)], "tenant"))


async def test_a_model_that_cuts_images_into_tiles_gets_the_engines_tokens_and_keys(both):
    try:
        model = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])
    except OSError as error:
        pytest.skip(f"SmolVLM cannot be downloaded: {error}")
    await (router := Router(model)).load()
    rendering, prompt = await serve(router, Pod(model), [user("Look:", CAT, DOG, "Which is larger?")])
    assert agree(rendering, prompt) and all(item.length > 800 for item in prompt.media)


async def test_all_three_chat_apis_give_the_same_keys(router):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(CAT).decode()}
    responses_part = {"type": "input_image", "image_url": data_url(CAT), "detail": "auto"}
    chat = await router.render([user(CAT)])
    messages = await router.render([user({"type": "image", "source": source})], "/v1/messages", max_tokens=1)
    responses = await router.render(path="/v1/responses", input=[user(responses_part)])
    assert chat.prompts[0].tokens > 300 and chat.prompts == messages.prompts == responses.prompts


async def test_a_url_is_matched_up_to_until_a_pod_reports_it_and_again_when_it_changes(router, pod):
    with picture_server(CAT) as server:
        chat = [user("Look at this one:", by_url(server.url), "What is it?")]
        first, prompt = await serve(router, pod, chat)
        before_image = prompt_keys(prompt, SCHEME, sha256_cbor)[: prompt.media[0].offset // 4]
        assert not first.whole and first.media_hash is None and first.prompts[0].keys[SCHEME] == before_image
        assert agree(known := await router.render(chat), prompt)
        assert known.prompts == (await router.render([user("Look at this one:", CAT, "What is it?")])).prompts
        assert not (await router.render(chat, tenant="another")).whole
        assert (await pod.render(chat, questions=known.images))[1] == {}
        server.file = DOG
        assert [agree(*await serve(router, pod, chat)) for _ in range(2)] == [False, True]
        assert server.fetches == 4  # each by the pod


@pytest.mark.parametrize(
    ("flags", "shared"), [(("--max-num-seqs", "8"), True), (("--mm-processor-kwargs", '{"max_pixels": 9000}'), False)]
)
async def test_a_report_holds_for_each_group_that_processes_images_alike(router, pod, flags, shared):
    await serve(router, pod, chat := [user(picture("webp", kind="WEBP"))])
    other_group = copy(router)
    other_group.settings = RenderSettings(router.settings.model, flags)
    await other_group.load()
    rendering = await other_group.render(chat)
    assert rendering.images and rendering.whole == shared


async def test_no_route_makes_a_router_fetch_a_url(router):
    with picture_server(CAT) as server:
        hidden = {"type": "text", "text": "", "uuid": "a", "image_url": server.url}
        await router.render([user(hidden)])
        await router.render([user({"type": "video_url", "video_url": {"url": server.url}})])
        batch = await router.render([[user(by_url(server.url))], [user(CAT)]], "/v1/chat/completions/batch")
        assert len(batch.prompts) == 2 and not batch.whole and server.fetches == 0


@pytest.mark.parametrize(
    ("file", "extras"),
    [
        (picture("large", (3000, 2000)), {}),
        (picture("webp", kind="WEBP"), {}),
        (CAT, {"mm_processor_kwargs": {"max_pixels": 50_000}}),
    ],
    ids=["large", "webp", "options"],
)
async def test_an_image_that_a_router_leaves_alone_is_exact_once_a_pod_has_reported_it(router, pod, file, extras):
    first, _ = await serve(router, pod, [user(file)], **extras)
    assert not first.whole and agree(*await serve(router, pod, answered([user(file)], "More."), **extras))


async def test_a_router_decodes_no_pixels_and_takes_broken_and_huge_images_as_unknown(router):
    broken = [b"noise", CAT[:20], claiming_size(9000, 9000), claiming_size(1 << 30, 1 << 30), claiming_size(8000, 1)]
    with patch.object(ImageFile.ImageFile, "load") as decode:
        for part in [*broken, by_url("data:image/png;base64,\N{SNOWMAN}"), by_url("file:///missing.png")]:
            rendering = await router.render([user("Look at this one:", part)])
            assert not rendering.whole and len(rendering.prompts[0].keys[SCHEME]) == 6
        assert (await router.render([user(picture("sound", (200, 200)))])).whole
    decode.assert_not_called()


async def test_a_next_turn_reads_no_image_again_and_a_burst_measures_a_size_once(router, pod):
    sizer = router.renderer.dry_runs[router.settings].sizer
    chats = [[user(picture(seed, (333, 222)))] for seed in range(6)]
    with patch.object(sizer, "_measure", wraps=sizer._measure) as measure:
        assert all(rendering.whole for rendering in await asyncio.gather(*map(router.render, chats)))
        assert measure.call_count == 1
        assert not (await router.render([user(*(picture(0, (70, 70 + step)) for step in range(50)))])).whole
        assert measure.call_count == 5
    await serve(router, pod, chats[0])
    with patch("cluster.router.tokenize.image_prompt.file_in") as read:
        rendering, prompt = await serve(router, pod, answered(chats[0], "And now?"))
    assert agree(rendering, prompt) and not read.called
    assert len(rendering.token_ids.ids) // 4 == len(prompt.tokens) - prompt.media[0].length + 1


async def test_images_past_the_context_are_not_hashed(router, pod):
    await serve(router, pod, [user(by_url(data_url(CAT), uuid="cat"))])
    [prompt] = (await router.render([user(*[by_url("", uuid="cat")] * 500)])).prompts
    assert CONTEXT < len(prompt.keys[SCHEME]) * SCHEME.unit_tokens < CONTEXT + 400


async def test_a_prediction_with_images_is_scored(router):
    assert (await router.render([user(CAT)])).is_exact


async def test_a_checkpoint_is_asked_for_where_a_system_prompt_with_an_image_ends(router, pod):
    system = user("Our logo:", CAT, "and our map:", DOG, "Be brief.") | {"role": "system"}
    rendering, prompt = await serve(router, pod, [system, user("Hello", CAT)])
    assert prompt.tokens[rendering.anchors[0].shared_tokens :][:5] == pod.renderer.tokenizer.encode("Hello")


async def test_a_video_stops_the_match_after_the_images_before_it(router, pod):
    video = {"type": "video_url", "video_url": {"url": "data:,"}}
    rendering = await router.render([user(CAT, "And this one:", video)])
    prompt, _ = await pod.render([user(CAT, "And this one:")])
    keys = rendering.prompts[0].keys[SCHEME]
    assert rendering.media_hash and len(keys) > 78 and keys == prompt_keys(prompt, SCHEME, sha256_cbor)[: len(keys)]


@pytest.mark.parametrize("pooling", [False, True])
async def test_tenants_share_no_name_and_so_no_processed_image(pod, pooling):
    async def image_of(tenant, part):
        prompt, _ = await pod.render([user(part)], tenant, pooling=pooling)
        return prompt.media[0]

    only_uuid = {"type": "image_url", "image_url": None, "uuid": f"logo {pooling}"}
    ours = await image_of("a", by_url(data_url(CAT), uuid=only_uuid["uuid"]))
    assert await image_of("a", only_uuid) == ours
    plain = await image_of("a", CAT)
    for guess in (only_uuid["uuid"], ours.name, plain.name):
        with pytest.raises(ValueError, match="Cache miss"):
            await image_of("b", only_uuid | {"uuid": guess})
    theirs = await image_of("b", by_url(data_url(DOG), uuid=only_uuid["uuid"]))
    assert (ours.length, theirs.length) == (300, 144)
    assert len({ours.name, theirs.name, plain.name, (await image_of("b", CAT)).name}) == 4
