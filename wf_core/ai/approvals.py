"""Asks a person whether a tool may run. One approval is one execution."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any, Final

from pydantic import ValidationError
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolsetTool,
)
from pydantic_core import to_jsonable_python

from wf_core.ai.calls import digest_of_call
from wf_core.ai.runs import AgentRun
from wf_core.bodies.questions import BodyQuestion, Form, Reply, form_of
from wf_core.errors import RuleError
from wf_core.journal.keys import escape
from wf_core.journal.trace import Row
from wf_core.questions.answers import fault_of
from wf_core.values import Json, encode_sorted
from wf_core.values.schemas import Contract, Schema

APPROVE: Final = "approve"
DENY: Final = "deny"
_REASON: Final = {"type": "string", "description": "Optional. If you deny, the model is told this"}


class Approvals:
    """The approvals that one response of a model needs. They are asked for all at once."""

    def __init__(
        self, run: AgentRun, ctx: RunContext[Any], agent: str, assignees: Sequence[str]
    ) -> None:
        self._run = run
        self._ctx = ctx
        self._agent = agent
        self._assignees = assignees
        self._results = DeferredToolResults()

    async def ask_all(self, requests: DeferredToolRequests) -> DeferredToolResults:
        tasks = [
            asyncio.create_task(self._decide(call, requests.metadata.get(call.tool_call_id)))
            for call in requests.approvals
        ]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        results = self._results
        return requests.build_results(approvals=results.approvals, answered_by=results.answered_by)

    async def _decide(self, call: ToolCallPart, details: Json | None) -> None:
        """If the approved tool has failed and its item is retried, a person is asked again."""
        run, manager = self._run, self._ctx.tool_manager
        assert manager is not None
        assert manager.tools is not None
        tool, arguments = manager.tools[call.tool_name], call.args_as_dict()
        if tool.tool_def.durable is False:
            cause = f'the tool "{call.tool_name}" needs approval, and each resume would run it.'
            raise run.body.host.mistake(run.body.line, f"{cause} Drop its durable=False.")
        shown: Json = {"agent": self._agent, "tool": call.tool_name, "arguments": arguments}
        if details:
            shown["details"] = to_jsonable_python(details)
        while True:
            question = _ToolQuestion(run, self._ctx, tool, shown, self._assignees)
            reply = await run.perform(question.run)
            failure = run.body.host.context.journal.forgotten_failure_at(
                self._key_of_execution(call, question.frame.key)
            )
            if failure is None:
                break
            shown = {**shown, "already tried": f"{failure.error_type}: {failure.message}"}
        self._take(call, question, reply)

    def _key_of_execution(self, call: ToolCallPart, question_key: str) -> str:
        body, name = self._run.body, f"{self._agent}.{call.tool_name}"
        digest = digest_of_call(self._run, name, b"", question_key.encode())
        return f"{body.frame.id}:{self._run.prefix}{escape(name)}@{digest}"

    def _take(self, call: ToolCallPart, question: _ToolQuestion, reply: Reply[Json]) -> None:
        call_id, reason = call.tool_call_id, reply.payload.get(question.reason_field)
        if reply.answered_by is not None:
            self._results.answered_by[call_id] = reply.answered_by
        if reply.outcome == DENY:
            self._results.approvals[call_id] = ToolDenied(reason) if reason else ToolDenied()
        else:
            corrected = question.corrected(reply.payload)
            self._results.approvals[call_id] = ToolApproved(override_args=corrected)
            self._run.approvals[call_id] = question.frame.key


class _ToolQuestion(BodyQuestion):
    """Its form has the tool's own arguments, and a field for a reason."""

    def __init__(
        self,
        run: AgentRun,
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
        shown: Json,
        assignees: Sequence[str],
    ) -> None:
        self._tool, self._ctx, self._arguments = tool, ctx, shown["arguments"]
        schema = tool.tool_def.parameters_json_schema
        is_taken = "reason" in schema.get("properties", {}) or "reason" in self._arguments
        self.reason_field = "reviewer_reason" if is_taken else "reason"
        form = self._form_for(run, schema, assignees)
        # The model's hidden arguments were noted when its response came.
        super().__init__(run.body, form, shown, self._arguments, None, run.body.line)
        signature = self._asked_step.signature + run.key.encode()
        self._asked_step = dataclasses.replace(self._asked_step, signature=signature)

    def _form_for(self, run: AgentRun, schema: Json, assignees: Sequence[str]) -> Form:
        steps, kind = run.body.steps, self._tool.tool_def.name
        # pydantic takes "5" for 5, and a schema does not. Such a draft must still be approvable.
        fields: Json = {
            name: each if self._fits(schema, name) else {}
            for name, each in schema.get("properties", {}).items()
        }
        answer = {
            "type": "object",
            "properties": {
                **{name: {} for name in self._arguments},
                **fields,
                self.reason_field: _REASON,
            },
            "additionalProperties": schema.get("additionalProperties", True),
            "$defs": schema.get("$defs", {}),
        }
        settings = kind, dict, (APPROVE, DENY), tuple(assignees)
        return steps.cached((settings, encode_sorted(answer)), form_of, steps, *settings, answer)

    def _fits(self, schema: Json, name: str) -> bool:
        if name in self._arguments:
            try:
                optional = Schema({**schema, "required": []})
                Contract("arguments", optional).check({name: self._arguments[name]})
            except RuleError:
                return False
        return True

    def corrected(self, payload: Json) -> Json | None:
        arguments = {name: value for name, value in payload.items() if name != self.reason_field}
        return None if arguments == self._arguments else arguments

    def _use_answer(self, payload: Json, row: Row) -> None:
        corrected = self.corrected(payload)
        if corrected is not None and row.outcome == APPROVE:
            try:
                validator = self._tool.args_validator
                validator.validate_python(corrected, context=self._ctx.validation_context)
            except ValidationError as error:
                raise RuleError(f"the tool cannot take this {fault_of(error)}") from None
        super()._use_answer(payload, row)
