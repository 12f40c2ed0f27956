"""LiteLLM's OpenAI and Ollama providers on their default settings, against the server whose address is given."""

import os
import sys
from typing import Literal

from pydantic import BaseModel

url = sys.argv[1]
for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
    os.environ[f"LITELLM_LOCAL_{table}"] = "True"  # or it downloads them, the prices as it is imported
os.environ |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_RUST": "0", "OLLAMA_API_BASE": url}

import litellm  # noqa: E402

litellm.disable_hf_tokenizer_download = True


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


openai = {"model": "openai/norn", "api_base": f"{url}/v1", "api_key": "none"}
hello = [{"role": "user", "content": "Hello"}]

for provider in (openai, {"model": "ollama_chat/norn", "api_base": url}, {"model": "ollama/norn", "api_base": url}):
    Pet.model_validate_json(
        litellm.completion(**provider, messages=hello, response_format=Pet).choices[0].message.content
    )
    chunks = litellm.completion(**provider, messages=hello, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == litellm.completion(**provider, messages=hello).choices[0].message.content != ""

tool = {"type": "function", "function": {"name": "adopt", "parameters": Pet.model_json_schema()}}
called = litellm.completion(**openai, messages=hello, tools=[tool], tool_choice="required")
Pet.model_validate_json(called.choices[0].message.tool_calls[0].function.arguments)

scored = litellm.completion(**openai, messages=hello, n=2, logprobs=True, top_logprobs=2, max_tokens=3)
assert [len(choice.logprobs.content[0].top_logprobs) for choice in scored.choices] == [2, 2]

Pet.model_validate_json(litellm.responses(**openai, input="Hello", text_format=Pet).output_text)
*_, last = litellm.responses(**openai, input="Hello", text_format=Pet, stream=True)
Pet.model_validate_json(last.response.output_text)
