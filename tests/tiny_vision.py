"""A small seeded model that reads pictures, its processor, and pictures for it."""

import base64
from io import BytesIO

import numpy as np
import tiny
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    SiglipImageProcessorPil,
)

from norn.processing_norn import NornProcessor
from norn.scripts.convert.vision import PLACEHOLDER, with_image_parts

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 4,
}
TOKEN, TOKENS = 259, 9


def model(**config):
    settings = {"vision_config": TOWER, "image_token_id": TOKEN, "projector_size": 64, "merge_patches": True}
    return tiny.model(**settings | config)


def image_processor():
    return SiglipImageProcessorPil(size={"height": 24, "width": 24})


def processor():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([PLACEHOLDER], special_tokens=True)
    tokenizer.chat_template = with_image_parts(tokenizer.chat_template, PLACEHOLDER)
    return NornProcessor(image_processor(), tokenizer, PLACEHOLDER, TOKENS, tokenizer.chat_template)


def save(built, folder):
    built.save_pretrained(folder)
    processor().save_pretrained(folder)
    return folder


def picture(seed, size=(40, 30)):
    blocks = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def file_bytes(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_bytes(image)).decode()


def user(*parts):
    """A message from texts, and from the seeds of pictures."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": picture(p)} for p in parts
    ]
    return {"role": "user", "content": content}


def encode(conversations, **options):
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor().apply_chat_template(conversations, **settings, processor_kwargs=options)


@torch.no_grad()
def greedy(built, messages, count=8):
    inputs = encode(messages)
    written = built.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return processor().decode(written)


TILING_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ ' ' if loop.first }}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def save_tiling_donor(folder, family="idefics3"):
    """A picture is up to 2 x 2 tiles and a small copy, of 9 tokens each."""
    tokenizer = tiny.tokenizer()
    tags = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens([*tags, "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"], True)
    tokenizer.eos_token, tokenizer.chat_template = "<end_of_utterance>", TILING_TEMPLATE
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    text = {**tiny.BACKBONE, "model_type": "llama", "max_position_embeddings": 2048, **ends}
    image = tokenizer.convert_tokens_to_ids("<image>")
    config = AutoConfig.for_model(
        family, vision_config=TOWER, text_config=text, scale_factor=2, image_token_id=image, pad_token_id=0
    )
    torch.manual_seed(0)
    donor = AutoModelForImageTextToText.from_config(config).eval()
    donor.generation_config.update(**ends, do_sample=False)
    donor.save_pretrained(folder)
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    Idefics3Processor(pixels, tokenizer, TOKENS, TILING_TEMPLATE).save_pretrained(folder)
    return folder
