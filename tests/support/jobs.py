"""A service that takes jobs, and agents that send theirs to `batch_server.py`."""

from datetime import timedelta

import wf_core as wf
from tests.support.batch_server import MODELS

POLL = 0.02


class Shouting(wf.BatchJob[str, str]):
    """It cannot find or cancel a job. `answer` gives a request's result, or None for none."""

    def __init__(self):
        self.service = Service()

    async def submit(self, requests, tag):
        return self.service.take(requests, tag)

    async def results(self, job):
        return self.service.results(job)


class FullShouting(Shouting):
    async def find(self, tag):
        return self.service.tags.get(tag)

    async def cancel(self, job):
        self.service.cancelled.append(job)


class Service:
    """A job ends at its second poll, unless `is_slow`. `faults` are raised by the next submits."""

    def __init__(self):
        self.jobs, self.tags, self.polls, self.cancelled = {}, {}, [], []
        self.faults, self.faults_after, self.poll_faults = [], [], []
        self.is_slow, self.answer, self.price = False, str.upper, 0

    @property
    def sent(self):
        return [sorted(requests.values()) for requests in self.jobs.values()]

    def take(self, requests, tag):
        if self.faults:
            raise self.faults.pop(0)
        self.tags[tag] = job = f"job{len(self.jobs)}"
        self.jobs[job] = dict(requests)
        if self.faults_after:
            raise self.faults_after.pop(0)
        return job

    def results(self, job):
        if self.poll_faults:
            raise self.poll_faults.pop(0)
        self.polls.append(job)
        requests = list(self.jobs[job].items())
        if job in self.cancelled:
            requests = requests[: len(requests) // 2]
        elif self.is_slow or self.polls.count(job) < 2:
            return None
        if self.price:
            wf.context().charge(self.price * len(requests))
        answers = {name: self.answer(request) for name, request in requests}
        return {name: answer for name, answer in answers.items() if answer is not None}


def shouting(kind=FullShouting, **options):
    job = kind()
    return wf.node(job, **{"name": "shout", "poll_seconds": POLL, **options}), job.service


def model_at(url, provider):
    if provider == "openai":
        from pydantic_ai.models.openai import OpenAIResponsesModel as Model
        from pydantic_ai.providers.openai import OpenAIProvider as Provider
    elif provider == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel as Model
        from pydantic_ai.providers.anthropic import AnthropicProvider as Provider
    else:
        from pydantic_ai.models.google import GoogleModel as Model
        from pydantic_ai.providers.google import GoogleProvider as Provider
    url += "/v1" * (provider == "openai")
    profile = {"openai_supports_batch_api": True} if provider == "openai" else None
    return Model(
        MODELS[provider],
        provider=Provider(base_url=url, api_key="key"),
        profile=profile,
        settings={"max_tokens": 300},
    )


def agent_at(url, provider, *, tools=(), batching=None, others=(), **options):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import BatchModelRequests

    from wf_core.ai import Durability

    poll = timedelta(seconds=POLL)
    batching = {"poll_interval": poll, "max_poll_interval": poll, **(batching or {})}
    capabilities = [Durability(**options), *others, BatchModelRequests(**batching)]
    return Agent(model_at(url, provider), name="clerk", tools=tools, capabilities=capabilities)
