"""Puts a prompt's images into its tokens, from what pods have reported and what a data URL's header says."""

from array import array
from dataclasses import dataclass, field, replace

from cluster.prefix.keys import Call, GivenImage, Media, Prompt
from cluster.protocol.images import HeldImage, ImageQuestion, media_name, name_by_content, name_by_uuid
from cluster.protocol.placeholders import count_tokens_of
from cluster.router.tokenize.image_header import file_in, size_of
from cluster.router.tokenize.image_sizer import ImageSizer
from cluster.router.tokenize.media import hash_url
from cluster.router.tokenize.shared_cache import SharedCache

MAX_HEADERS = 32  # for one request
MAX_NEW_SIZES = 4  # for one request
MAX_QUESTIONS = 128  # they travel in a header


@dataclass
class ExpandedPrompt:
    prompt: Prompt  # an image that is not known stands in it as one of a usual size
    known_tokens: int  # those before the first such image
    text_tokens: int  # before the images were put in
    questions: list[ImageQuestion] = field(default_factory=list)

    def position_of(self, text_position: int) -> int:
        """Where a position in the text's tokens lies now. Each image has replaced a mark of the same length."""
        media = self.prompt.media
        kept_tokens = len(self.prompt.tokens) - sum(item.length for item in media)
        position = text_position
        for item in media:
            if item.offset < position:
                position += item.length - (self.text_tokens - kept_tokens) // len(media)
        return position


def unexpanded(call: Call) -> ExpandedPrompt:
    return ExpandedPrompt(call.prompt, len(call.prompt.tokens), len(call.prompt.tokens))


@dataclass
class RequestImages:
    """One request's images, for one model and its flags."""

    sizer: ImageSizer
    reported: SharedCache[str, HeldImage]  # by source
    settings: str  # a hash of the model and how it processes images
    names_adapter: bool  # an adapter that changes the vision tower is part of an image's name
    context_tokens: int
    tenant: str | None
    urls: dict[str, str]  # by the hashes that stand for them in the body
    headers_read: int = 0
    new_sizes: int = 0

    async def expand(self, call: Call) -> ExpandedPrompt:
        held: list[HeldImage | None] = []
        questions = []
        room_tokens = self.context_tokens
        for place, image in enumerate(call.images):
            source = self._source(image)
            report = self.reported.get(source)
            questions.append(ImageQuestion(place, source, report.checksum if report else None))
            known = None
            if room_tokens > 0:  # a short body can name many large images, and keys past the context are of no use
                known = report or await self._inspect(image)
            room_tokens -= count_tokens_of(known.placeholder) if known else 0
            held.append(known)
        questions.sort(key=lambda question: question.checksum is not None)

        assert self.sizer.usual
        placeholders = [image.placeholder if image else self.sizer.usual for image in held]
        text_tokens = array("I", call.prompt.tokens)
        tokens, spans = self.sizer.expansions.expand(text_tokens, placeholders, self._source(call.images[-1]))
        prefix = f"{call.prompt.lora[0]}:" if call.prompt.lora and self.names_adapter else ""
        media = [Media(*span, prefix + image.name if image else "") for span, image in zip(spans, held, strict=True)]
        known_tokens = min((item.offset for item in media if not item.name), default=len(tokens))
        prompt = replace(call.prompt, tokens=tokens, media=tuple(sorted(media)))
        return ExpandedPrompt(prompt, known_tokens, len(call.prompt.tokens), questions[:MAX_QUESTIONS])

    def _source(self, image: GivenImage) -> str:
        """vLLM looks an image up by its uuid, whatever comes with it."""
        url = image.url or ""
        given = ("uuid", image.uuid) if image.uuid is not None else ("url", url if url in self.urls else hash_url(url))
        return media_name(self.settings, self.tenant, image.options, *given)

    async def _inspect(self, image: GivenImage) -> HeldImage | None:
        """A client's options for the processor could make it take any amount of memory, so the router runs none."""
        if not (image.url and image.usual_processing) or self.headers_read >= MAX_HEADERS:
            return None
        if not (file := file_in(self.urls.get(image.url, image.url))):
            return None
        self.headers_read += 1
        if not (size := size_of(file)):
            return None
        if not self.sizer.knows(size):
            self.new_sizes += 1
            if self.new_sizes > MAX_NEW_SIZES:
                return None
        if not (placeholder := await self.sizer.placeholder(size)):
            return None
        if image.uuid is not None:
            return HeldImage(name_by_uuid(self.tenant, image.options, image.uuid), placeholder)
        return HeldImage(name_by_content(self.tenant, image.options, file), placeholder)
