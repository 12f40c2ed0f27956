"""LangChain's chat models on their default settings, against the server whose address is given."""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Pet(BaseModel):
    """A pet to adopt."""

    kind: Literal["cat", "dog"]
    tame: bool


url = sys.argv[1]
chat = ChatOpenAI(model="norn", base_url=f"{url}/v1", api_key="none")
responses = ChatOpenAI(model="norn", base_url=f"{url}/v1", api_key="none", use_responses_api=True)
notes = {"type": "file", "base64": "VHVsaXBzLg==", "mime_type": "text/plain", "filename": "notes.txt"}

for model in (chat, responses, ChatOllama(model="norn", base_url=url)):
    assert type(model.with_structured_output(Pet).invoke("A pet, please.")) is Pet
    assert "".join(chunk.text for chunk in model.stream("Hello")) == model.invoke("Hello").text != ""

for model in (chat, responses):
    assert type(model.with_structured_output(Pet, method="function_calling").invoke("A pet, please.")) is Pet
    called = model.bind_tools([Pet], tool_choice="any", parallel_tool_calls=False).invoke("Adopt one.")
    result = ToolMessage("Adopted.", tool_call_id=called.tool_calls[0]["id"])
    assert model.invoke(["Adopt one.", called, result]).text
    with_file = model.invoke([HumanMessage([{"type": "text", "text": "Hello"}, notes])])
    assert with_file.usage_metadata["input_tokens"] > model.invoke("Hello").usage_metadata["input_tokens"]

assert chat.bind(logprobs=True).invoke("Hello").response_metadata["logprobs"]["content"][0]["logprob"] < 0
