"""Gives the tiny Gated DeltaNet hybrid a vision tower, in the shape of Qwen3.5."""

from pathlib import Path
from typing import Any

import transformers

START = "<|vision_start|>"
END = "<|vision_end|>"
IMAGE = "<|image_pad|>"
VIDEO = "<|video_pad|>"
PATCH_PIXELS = 16  # a token stands for two by two patches
MIN_TOKENS = 4  # of an image
MAX_TOKENS = 1024
TEXT_CONTENT = r"""{{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}"""
CONTENT_IN_PARTS = r"""{{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}{{ message.content }}
    {%- elif message.content %}
        {%- for part in message.content %}
            {%- if part.type == 'image' %}{{ '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- elif part.type == 'video' %}{{ '<|vision_start|><|video_pad|><|vision_end|>' }}
            {%- else %}{{ part.text }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}"""


def add_image_marks(tokenizer: Any) -> None:
    tokenizer.add_tokens([START, END, IMAGE, VIDEO], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace(TEXT_CONTENT, CONTENT_IN_PARTS)


def with_vision_tower(text_config: Any, tokenizer: Any) -> Any:
    # An image's tokens have a position in time, height and width, which share the 8 rotary frequencies.
    text_config.rope_parameters |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    tower = transformers.Qwen3_5VisionConfig(
        depth=1,
        hidden_size=128,
        intermediate_size=256,
        num_heads=2,
        patch_size=PATCH_PIXELS,
        out_hidden_size=text_config.hidden_size,
        num_position_embeddings=64,
        initializer_range=text_config.initializer_range,
    )
    start, end, image, video = tokenizer.convert_tokens_to_ids([START, END, IMAGE, VIDEO])
    config = transformers.Qwen3_5Config(
        text_config=text_config,
        vision_config=tower,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_processor(tokenizer: Any, folder: Path) -> None:
    token_pixels = (2 * PATCH_PIXELS) ** 2
    size = {"shortest_edge": MIN_TOKENS * token_pixels, "longest_edge": MAX_TOKENS * token_pixels}  # both are areas
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=PATCH_PIXELS)
    videos = transformers.Qwen3VLVideoProcessor(size=size, patch_size=PATCH_PIXELS)
    transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)
