"""One request with each real client, and the replies that their services give."""

import asyncio

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import openai
import requests
from google import genai
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MESSAGES = [{"role": "user", "content": "Hello"}]


def openai_at(url, timeout=9):
    return openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0, timeout=timeout)


def model_at(url, name="gpt-5", timeout=9):
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=openai_at(url, timeout)))


async def with_openai(url, timeout=9):
    async with openai_at(url, timeout) as client:
        return await client.chat.completions.create(model="gpt-5", messages=MESSAGES)


async def with_anthropic(url, timeout=9):
    options = {"base_url": url, "api_key": "key", "max_retries": 0, "timeout": timeout}
    async with anthropic.AsyncAnthropic(**options) as client:
        return await client.messages.create(model="claude", max_tokens=9, messages=MESSAGES)


async def with_gemini(url, timeout=9):
    options = {"base_url": url, "timeout": round(timeout * 1000)}
    async with genai.Client(api_key="key", http_options=options).aio as client:
        return await client.models.generate_content(model="gemini-2.5-flash", contents="Hello")


async def with_bedrock(url, timeout=9):
    client = aws_client("bedrock-runtime", url, timeout)
    messages = [{"role": "user", "content": [{"text": "Hello"}]}]
    return await asyncio.to_thread(client.converse, modelId="nova", messages=messages)


async def with_dynamodb(url, timeout=9):
    return await asyncio.to_thread(aws_client("dynamodb", url, timeout).list_tables)


_AWS = botocore.session.Session()


def aws_client(service, url, timeout):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=timeout)
    keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    return _AWS.create_client(service, "us-east-1", endpoint_url=url, config=config, **keys)


async def with_pydantic_ai(url, timeout=9):
    return await Agent(model_at(url, timeout=timeout)).run("Hello")


async def with_httpx(url, timeout=9):
    async with httpx.AsyncClient(trust_env=False, timeout=timeout) as client:
        return (await client.get(url)).raise_for_status().json()


async def with_requests(url, timeout=9):
    response = await asyncio.to_thread(requests.get, url, timeout=timeout)
    response.raise_for_status()
    return response.json()


async def with_aiohttp(url, timeout=9):
    options = {"raise_for_status": True, "timeout": aiohttp.ClientTimeout(timeout)}
    async with aiohttp.ClientSession(**options) as session, session.get(url) as response:
        return await response.json()


MODEL_CLIENTS = [with_openai, with_anthropic, with_gemini, with_bedrock, with_pydantic_ai]
PLAIN_CLIENTS = [with_httpx, with_requests, with_aiohttp, with_dynamodb]


def chat(text="fine", model="gpt-5", finish="stop", tokens=(1000, 100), **more):
    usage = {
        "prompt_tokens": tokens[0],
        "completion_tokens": tokens[1],
        "total_tokens": sum(tokens),
    }
    message = {"role": "assistant", "content": text}
    choices = [{"index": 0, "finish_reason": finish, "message": message}]
    reply = {"id": "1", "object": "chat.completion", "created": 1_780_000_000, "model": model}
    return 200, {}, reply | {"choices": choices, "usage": usage} | more


def refusal(status, headers=None, **error):
    return status, headers or {}, {"error": {"message": "no", **error}}


def aws_refusal(status, code):
    return status, {"x-amzn-ErrorType": code}, {"__type": code, "message": "no"}


_SUCCESSES = {
    with_anthropic: {
        "id": "1", "type": "message", "role": "assistant", "model": "claude-haiku-4-5",
        "content": [{"type": "text", "text": "fine"}],
        "usage": {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 100},
    },
    with_gemini: {
        "candidates": [{"content": {"parts": [{"text": "fine"}]}}],
        "modelVersion": "gemini-2.5-flash",
        "usageMetadata": {
            "promptTokenCount": 1000, "candidatesTokenCount": 60, "thoughtsTokenCount": 40,
            "totalTokenCount": 1100,
        },
    },
    with_bedrock: {
        "output": {"message": {"role": "assistant", "content": [{"text": "fine"}]}},
        "usage": {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100},
    },
}  # fmt: skip


def success_for(client):
    """Each has 1,000 tokens in, and 100 out."""
    return (200, {}, _SUCCESSES[client]) if client in _SUCCESSES else chat()
