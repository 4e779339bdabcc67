"""A body's call: it uses the recorded result or failure, or else has the call made."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from types import FunctionType, MethodType
from typing import Any, Final

import msgspec
from msgspec import Raw

from wf_core.bodies.awaits import Await, FailedAwait
from wf_core.bodies.body import Body
from wf_core.bodies.exceptions import StoredException, restore_exception, store_exception
from wf_core.bodies.functions import code_of
from wf_core.bodies.results import VALUE, restore_result, store_result
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.steps import unbound
from wf_core.bodies.undoing import Undoable, UndoLog, values_in
from wf_core.compiler.plan import CallStep, Link
from wf_core.compiler.redaction import Hidden, without
from wf_core.errors import CallerError, DamagedError, RuleError, StoreError
from wf_core.handlers.cache_policy import identity_of_object
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import handler_of
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Called, Keyed, Postponed, Raised
from wf_core.journal.trace import NOTHING, Row, shown
from wf_core.machine.calls import call_row, continue_attempts, look_in_cache, record_result
from wf_core.machine.effects import Call, Steps
from wf_core.machine.failures import AbandonedError, Failure, StepError, describe_error
from wf_core.machine.frames import Frame
from wf_core.values import Json, decode, encode, encode_sorted, pack, unpack
from wf_core.values.conversion import Conversion
from wf_core.values.exact import exact_identity
from wf_core.values.notes import SCALARS, Noted, distinguishing, notes_in
from wf_core.values.noting import UNCHECKED, add_notes

_OK: Final = Link("ok", None)
_NONE: Final[Sequence[Keyed]] = ()


class BodyCall(Await):
    """One call. It is the machine's `DirectCall` too."""

    __slots__ = (
        "_arguments",
        "_body",
        "_callee",
        "_digest",
        "_function",
        "_hidden",
        "_identity",
        "_is_new",
        "_is_snapshot_fixed",
        "_payload",
        "_snapshot",
    )

    step: CallStep
    # The arguments as JSON, or a deep copy of those that are not JSON. Fixed ones need no copy.
    _snapshot: Any

    def __init__(
        self, body: Body, step: CallStep, callee: Callee, function: Callable[..., Any], line: Line
    ) -> None:
        self.step = step
        self.line = line
        self._body = body
        self._callee = callee
        self._function = function

    def start(
        self, args: tuple[Any, ...], kwargs: Json, implicit: Json | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Take the arguments as they are now, and give the coroutine that makes the call."""
        body, callee = self._body, self._callee
        conversion = Conversion(callee.classes)
        try:
            given = callee.by_name(args, kwargs)
            arguments = conversion.run(given, "its argument")
            if conversion.was_json:
                given = arguments
                cannot_change = SCALARS.issuperset(map(type, arguments.values()))
                self._snapshot = (args, kwargs) if cannot_change else encode((args, kwargs))
                self._is_snapshot_fixed = cannot_change
            else:
                arguments = add_notes(given, arguments, UNCHECKED)
                self._snapshot, self._is_snapshot_fixed = copy.deepcopy((args, kwargs)), False
        except (TypeError, RuleError) as error:
            raise self._refusal(error) from None
        hiding, self._hidden = body.hiding, self.step.inputs.hidden
        if self._hidden or hiding.has_texts or not conversion.was_json:
            self._hidden = hiding.hidden_in(given, arguments, self._hidden)
        if implicit or callee.defaults:
            arguments = {**(implicit or {}), **callee.defaults, **arguments}
        self._arguments = arguments
        self._payload = identity = encode_sorted(arguments)
        if Noted.any_exists and (extra := distinguishing(notes_in(arguments))):
            identity += encode_sorted(extra)
        self._identity = identity
        self._digest = digest_of(self.step.signature + body.frame.item_digest + identity)
        if callee.cache is not None:
            self._require_one_handler(implicit)
        return body.expect(self, self._run())

    def _require_one_handler(self, implicit: Json | None) -> None:
        """Refuse two handlers, or two objects, whose results the cache could not tell apart."""
        callee, owner = self._callee, getattr(self._function, "__self__", None)
        is_known_by_class = (implicit or {}).get("self") == type(owner).__name__
        known_as = "cached", callee.name, callee.version, type(owner).__name__
        first = self._body.steps.cached(known_as, lambda: (code_of(self._function), callee, owner))
        is_plain = isinstance(callee.function, FunctionType) and not callee.function.__closure__
        is_same = first[0] == code_of(self._function) if is_plain else first[1] is callee
        if not is_same:
            cause = f'two cached handlers are named "{callee.name}". Give one @node(name=…).'
            raise self._body.host.mistake(self.line, cause)
        if is_known_by_class and first[2] is not owner:
            raise self._body.host.mistake(
                self.line,
                f"{callee.name}() is called on two objects, and the cache cannot tell them apart. "
                "Use one object and pass what differs, or make their class a frozen dataclass.",
            )

    def _refusal(self, error: Exception) -> Exception:
        """A bad value, such as NaN, fails only its item. A mistake in the code stops the run."""
        cause = str(error).replace("its argument.", "its argument ").rstrip(".")
        message = f"{self._callee.name}() cannot be called so: {cause}."
        if "is a coroutine" in cause:
            message = (
                message.partition(", which")[0] + ". Put `await` before the call that gives it."
            )
        elif "has no JSON form" in cause:
            message += (
                " Reach a client from inside the function, or through wf.context().resources."
            )
        elif isinstance(error, RuleError):
            return RuleError(at_line(self.line, message))
        return self._body.host.mistake(self.line, message)

    async def _run(self) -> Any:
        body = self._body
        await body.begin(self, f"{self.step.label}@{self._digest}")
        first = body.functions.setdefault(self._digest, self._function)
        if first is not self._function:
            self._require_same_function(first)
        journal = body.host.context.journal
        position, records = 0, _NONE
        if journal.has_records:
            position, records = (
                journal.position_of(self.key),
                journal.recall(self.key, self._digest),
            )
        self._is_new = not records
        outcome = self._replay(records) if records else None
        if outcome is None:
            outcome = await self._perform(records)
        elif len(body.branches) > 1:
            await body.ordering().wait_for_turn(position)
        if isinstance(outcome, FailedAwait):
            assert outcome.error is not None
            raise body.raising(self, outcome, outcome.error)
        return outcome[0]

    def _perform(self, records: Sequence[Keyed]) -> Awaitable[tuple[Any] | FailedAwait]:
        body = self._body
        frame = body.frame_for(self)
        frame.just_answered, body.frame.just_answered = body.frame.just_answered, False
        steps, may_block = self._make(frame, records), self.step.batch is not None
        return body.perform(self, frame, steps, is_long=may_block)

    def _require_same_function(self, first: Callable[..., Any]) -> None:
        """Refuse an equal call of another function of this name: the two could swap results."""
        if code_of(first) != code_of(self._function):
            cause = f'two functions named "{self._callee.name}" are called with the same arguments.'
            raise self._body.host.mistake(self.line, f"{cause} Give one @node(name=…).")

    def _replay(self, records: Sequence[Keyed]) -> tuple[Any] | FailedAwait | None:
        """The newest result that fits the hint, or the failure. None if the call must be made."""
        host, last = self._body.host, records[-1]
        host.repeats.uncount(self.key)
        host.watcher.events += 1
        try:
            if type(last) is Raised:
                host.context.stats.calls_reused += 1
                return self._take_failure(last, None)
            for record in reversed(records):
                if type(record) is Called:
                    try:
                        result, _ = self._take_output(unpack(record.output))
                    except RuleError:
                        continue
                    host.context.stats.calls_reused += 1
                    return (result,)
        except StoreError as damage:
            host.stop_for_crash(damage)
            raise
        if type(last) is Called:
            host.context.journal.changed += 1
        return None

    def _make(self, frame: Frame, records: Sequence[Keyed]) -> Steps[tuple[Any] | FailedAwait]:
        context, step = self._body.host.context, self.step
        if self._hidden is not step.inputs.hidden:
            step = dataclasses.replace(step, **unbound(self._hidden, step.outputs.hidden))
        call = Call(frame, step, self.key, self._digest, self._payload, [], self)
        if self._callee.cache and (yield from self._look_in_cache(call)):
            try:
                return self._take_result(call)
            except RuleError:  # The handler's hint has changed since, so the call is made.
                call.hit = call.result = None
        if records and type(records[-1]) is Postponed:
            yield from continue_attempts(context, call, records[-1])
        yield call
        if call.result is None:
            if call.error is None:
                raise AbandonedError
            return self._record_failure(call, call.error)
        try:
            return self._take_result(call)
        except RuleError as error:
            # The hint may be what is wrong, so the result is kept.
            stored = Raw(pack(call.result[1]))
            context.log.append(Called(self.key, self._digest, "ok", stored, frame.item_labels))
            return self._record_failure(call, RuleError(at_line(self.line, str(error))))

    def _look_in_cache(self, call: Call) -> Steps[bool]:
        body, callee = self._body, self._callee
        given = body.steps.plan.overrides.get(callee.name)
        callee = given.callee if given and given.callee else callee
        if callee.cache is None:
            return False
        # A document's results have another form, so its keys must differ.
        identity = b"body " + encode_sorted(self._callee.name) + callee.version + self._identity
        identity += exact_identity(self._exact_arguments())
        return (yield from look_in_cache(body.host.context, call, callee.cache, identity))

    def _exact_arguments(self) -> Json:
        """The arguments as Python values, with the defaults and the object of a method."""
        signature, found = self._callee.signature, self._by_name()
        for name, parameter in signature.parameters.items() if signature else ():
            if name in self._callee.defaults:
                found.setdefault(name, parameter.default)
        if isinstance(self._function, MethodType):
            found["self"] = identity_of_object(self._function.__self__)
        return found

    def _take_result(self, call: Call) -> tuple[Any]:
        """Log a call's result. Raises `RuleError` if it does not fit its hint."""
        assert call.result is not None
        context, output = self._body.host.context, call.result[1]
        stored = Raw(pack(output))
        record = Called(self.key, self._digest, "ok", stored, call.frame.item_labels)
        result, hidden = self._take_output(
            output if type(output[VALUE]) in SCALARS else unpack(stored)
        )
        is_shown_whole = not hidden and not Noted.any_exists and len(output) == 1
        traced = stored if is_shown_whole else shown({VALUE: output[VALUE]}, hidden)
        record_result(context, call, self._row(call, traced, None), record)
        return (result,)

    def _row(self, call: Call, output: Raw, error: str | None) -> Row:
        row = call_row(self._body.host.context, call, None if error else _OK, error)
        row.output = output
        return row

    def _take_output(self, output: Json) -> tuple[Any, Hidden]:
        """The result, and what is hidden of the output."""
        body, callee = self._body, self._callee
        hiding, marked = body.hiding, self.step.outputs.hidden
        value = output[VALUE]
        values = values_in([self._arguments, value]) if callee.can_be_undone else None
        result = restore_result(callee.result, output)
        hidden: Hidden = ()
        if marked or hiding.has_texts or callee.result is None:
            hidden = hiding.hidden_in({VALUE: result}, {VALUE: value}, marked)
        body.succeeded(self)
        if values is not None:
            body.undo_log = body.undo_log or UndoLog(body.visits)
            body.undo_log.add(Undoable(callee, values, self.time, self.branch, self.key))
        if callee.undoes is not None:
            self._note_undoing(callee.undoes)
        return result, hidden

    def _note_undoing(self, undone: Callee) -> None:
        body: Body | None = self._body
        values = values_in(self._arguments)
        while body is not None:
            if body.undo_log and body.undo_log.undo(undone, values, self.key, self.branch):
                return
            body = body.outer

    def _record_failure(self, call: Call, error: BaseException) -> FailedAwait:
        context, hidden = self._body.host.context, call.hidden_texts()
        error_type, message = describe_error(error, hidden, context.mask)
        stored = Raw(encode(store_exception(error)))
        record = Raised(self.key, self._digest, error_type, message, call.frame.item_labels, stored)
        context.log.append(self._row(call, NOTHING, f"{error_type}: {message}"))
        context.log.append(record)
        return self._take_failure(record, error, hidden)

    def _take_failure(
        self, record: Raised, cause: BaseException | None, hidden: Sequence[str] = ()
    ) -> FailedAwait:
        body = self._body
        try:
            stored = msgspec.json.decode(record.exception, type=StoredException)
        except ValueError as damage:
            raise DamagedError(
                f"A stored failure is damaged: {damage}. Start the run over."
            ) from None
        failed = body.failed(self)
        failed.error = restore_exception(stored)
        cause = cause or StepError(record.error_type, record.message)
        failed.failure = Failure(
            body.frame, self.step.id, record.error_type, record.message, cause, hidden
        )
        body.host.context.stats.errors[self.step] += 1
        return failed

    # What the driver uses.

    def invoke(self, context: Any) -> Any:
        args, kwargs = self._copy_arguments()
        function, callee, body = self._function, self._callee, self._body
        if body.host.options.fakes or body.steps.plan.overrides:
            function, callee = self._replacement()
        if callee.contexts:
            contexts = dict.fromkeys(callee.contexts, context)
            return function(**self._callee.by_name(tuple(args), kwargs), **contexts)
        return function(*args, **kwargs)

    def estimate_tokens(self) -> object:
        return 0 if self._callee.tokens is None else self._callee.tokens(self._by_name())

    def _by_name(self) -> Json:
        args, kwargs = self._copy_arguments()
        return self._callee.by_name(tuple(args), kwargs)

    def _copy_arguments(self) -> Any:
        snapshot = self._snapshot
        if self._is_snapshot_fixed:
            return snapshot
        return decode(snapshot) if type(snapshot) is bytes else copy.deepcopy(snapshot)

    def _replacement(self) -> tuple[Callable[..., Any], Callee]:
        """The fake that a test has given, or the handler of this name in the run's registry."""
        body, callee = self._body, self._callee
        for original, fake in body.host.options.fakes.items():
            if original == self._function or handler_of(original).callee is callee:
                return fake, callee
        given = body.steps.plan.overrides.get(callee.name)
        if given is None or callee.function is None or given.callee is callee:
            return self._function, callee
        if given.callee is None or given.callee.function is None:
            cause = f'the registry has a plain function for "{callee.name}".'
            raise CallerError(at_line(self.line, f"{cause} Mark it @node, or use wf_core.testing."))
        return given.callee.function, given.callee

    def store(self, returned: Any) -> Json:
        return store_result(self._callee.result, returned)

    def is_wanted(self) -> bool:
        return not self.future.cancelled()

    def count_if_repeat(self) -> bool:
        if not self._is_new:
            return True
        what = f"this call of {self._callee.name}()"
        return self._body.host.repeats.count(self.key, self.line, what, self._shown_arguments)

    def _shown_arguments(self) -> Any:
        return without(decode(self._payload), self._hidden)
