"""A body's call: it uses the recorded result or failure, or else has the call made."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, Final

import msgspec
from msgspec import Raw

from wf_core.bodies.awaits import Await, FailedAwait
from wf_core.bodies.body import Body
from wf_core.bodies.functions import class_of_owner, code_of, name_of_lambda
from wf_core.bodies.results import (
    VALUE,
    StoredException,
    hidden_in,
    restore_exception,
    restore_result,
    store_exception,
    store_result,
)
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.steps import unbound
from wf_core.bodies.undoing import Undo, Undoable, UndoLog, values_in
from wf_core.compiler.plan import CallStep, Link
from wf_core.compiler.redaction import Hidden
from wf_core.errors import CallerError, DamagedError, RuleError, StoreError
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import handler_of
from wf_core.identity import format_2
from wf_core.identity.findings import NOTHING_CARRIED, Carried, Fingerprint
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Called, Keyed, Postponed, Raised
from wf_core.journal.trace import NOTHING, Row, shown
from wf_core.machine.cache_key import CachedCall
from wf_core.machine.calls import (
    call_row,
    continue_attempts,
    look_in_cache,
    record_result,
    without_undone_edits,
)
from wf_core.machine.effects import Call, Steps
from wf_core.machine.failures import AbandonedError, Failure, StepError, describe_error
from wf_core.machine.frames import Frame
from wf_core.values import Json, decode, encode, encode_sorted, in_own_order, pack, unpack
from wf_core.values.conversion import ANY_STORABLE, Conversion, to_json
from wf_core.values.exact import exact_identity
from wf_core.values.notes import SCALARS, Noted, distinguishing, notes_in
from wf_core.values.noting import UNCHECKED, add_notes

_OK: Final = Link("ok", None)
_NONE: Final[Sequence[Keyed]] = ()


class BodyCall(Await):
    """One call. It is the machine's `DirectCall` too."""

    __slots__ = (
        "_arguments",
        "_asked",
        "_body",
        "_callee",
        "_carried",
        "_digest",
        "_function",
        "_hidden",
        "_identity",
        "_is_new",
        "_is_snapshot_fixed",
        "_payload",
        "_snapshot",
        "_undone",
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
        self._carried = NOTHING_CARRIED
        # What it asks the cache for, if it is cached.
        self._asked: CachedCall | None = None
        # For each call that it may have undone: what takes that out of the cache.
        self._undone: Sequence[Callable[[], None]] = ()

    def start(self, args: tuple[Any, ...], kwargs: Json) -> Coroutine[Any, Any, Any]:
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
        if self._hidden or not conversion.was_json:
            self._hidden = hiding.learn(given, arguments, self._hidden)
        self._arguments = {**callee.defaults, **arguments} if callee.defaults else arguments
        self._payload, self._identity = _payload_and_identity(self._arguments)
        if body.host.context.journal.first_version < 3:
            self._digest = self._digest_in_format_2()
        else:
            self._digest = self._digest_of(self._identity + self._take_carried())
        if callee.cache is not None and body.host.context.cache is not None:
            self._asked = self._for_cache()
        return body.expect(self, self._run())

    # What the call is known by.

    def _digest_of(self, identity: bytes) -> str:
        return digest_of(self.step.signature + self._body.frame.item_digest + identity)

    def _take_carried(self) -> bytes:
        """What the callable adds to the call's identity."""
        function, context = self._function, self._body.host.context
        self._carried = carried = self._body.host.options.inspector.carried_by(function)
        identity = carried.identity
        if type(function) is not FunctionType:
            identity += class_of_owner(function).encode()
        elif function.__name__ == "<lambda>":
            identity += name_of_lambda(context, function.__code__).encode()
        if carried.given:
            self._show(carried.given)
        return identity

    def _show(self, given: Json) -> None:
        """Add carried values to the trace. One that cannot be stored is left out.

        So is an object's attribute. Without its object, nothing says whether it is hidden.
        """
        converted: Json = {}
        for name, value in given.items():
            with suppress(RuleError):
                converted |= {} if "." in name else {name: to_json(value, name, ANY_STORABLE)}
        kept = {name: given[name] for name in converted}
        if hidden := self._body.hiding.learn(kept, converted):
            self._hidden += hidden
        self._payload = encode_sorted({**converted, **self._arguments})

    def _digest_in_format_2(self) -> str:
        """A lambda may have been recorded by another version of Python, which spelled it so."""
        body, digests = self._body, []
        for as_python_3_11 in (False, True):
            payload, identity = self._in_format_2(as_python_3_11=as_python_3_11)
            digests.append(digest := self._digest_of(identity))
            key = f"{body.frame.id}:{self.step.label}@{digest}"
            if digest in body.callables or body.host.context.journal.has_unused(key):
                break
        else:
            digest = digests[0]
        self._payload = payload
        return digest

    def _in_format_2(self, *, as_python_3_11: bool = False) -> tuple[bytes, bytes]:
        if self._function is self._callee.function:
            return _payload_and_identity(self._arguments)
        implicit = format_2.implicit_arguments(self._function, as_python_3_11=as_python_3_11)
        return _payload_and_identity({**implicit, **self._arguments})

    def _require_one_callable(self, first: Callable[..., Any], carried: Carried) -> None:
        """Refuse an equal call of another callable, as a resume could swap their results."""
        name, host = self._callee.name, self._body.host
        if code_of(first) != code_of(self._function):
            cause = f'two functions named "{name}" are called with the same arguments.'
            raise host.mistake(self.line, f"{cause} Give one @node(name=…).")
        difference = self._carried.uncounted.first_difference(carried.uncounted)
        if difference is not None:
            raise host.mistake(
                self.line,
                f"this call of {name}() differs from an earlier one of its item only in "
                f"{difference}, which is no part of a recorded call. A resume could swap their "
                "results. Pass what differs as an argument, or pass a name that stands for it. "
                "If the two mean the same, use one object for both.",
            )

    # What it is known by in the cache.

    def _for_cache(self) -> CachedCall | None:
        function, callee = self._cached_handler()
        if callee.cache is None:
            return None
        # A document's results have another form, so its keys must differ.
        name = b"body " + encode_sorted(self._callee.name) + callee.version
        owner = class_of_owner(self._function).encode()
        identity = name + owner + self._identity
        if not self._is_snapshot_fixed or self._callee.defaults:
            identity += exact_identity(self._exact_arguments()) + in_own_order(self._arguments)
        fingerprint = self._body.host.context.fingerprint(function, callee.result)
        if fingerprint.uncounted:
            self._require_one_handler(fingerprint)

        def in_schema_1() -> tuple[bytes, bytes]:
            of_owner: Json = {}
            if isinstance(self._function, MethodType):
                of_owner["self"] = format_2.identity_of_object(self._function.__self__)
            exact = exact_identity(self._exact_arguments() | of_owner)
            return name + self._in_format_2()[1] + exact, exact_identity(of_owner)

        asked = CachedCall(self._callee.name, callee.cache, identity, fingerprint, in_schema_1)
        if self._body.host.context.journal.first_version < 3:
            # The old entry is that of the first object, even if this run only replays its call.
            of_callable = name, in_schema_1()[1], callee.cache.bound_in_schema_1
            first = self._body.steps.cached(of_callable, lambda: fingerprint)
            if first.carried != fingerprint.carried:
                asked.in_schema_1 = lambda: (b"", fingerprint.carried.encode())
        return asked

    def _cached_handler(self) -> tuple[Callable[..., Any], Callee]:
        """The run's registry may have another handler of this name."""
        given = self._body.steps.plan.overrides.get(self._callee.name)
        if given is None or given.callee is None or given.callee is self._callee:
            return self._function, self._callee
        return given.callee.function or self._function, given.callee

    def _require_one_handler(self, fingerprint: Fingerprint) -> None:
        """Refuse two handlers, or two objects, whose results the cache could not tell apart."""
        name = self._callee.name
        known_as = name, self._callee.version, class_of_owner(self._function)
        first = self._body.host.first_cached(known_as, fingerprint)
        difference = fingerprint.uncounted.first_difference(first.uncounted)
        if difference is not None:
            raise self._body.host.mistake(
                self.line,
                f'two cached handlers named "{name}" differ only in {difference}, so the cache '
                "cannot tell them apart. Use one and pass what differs, or have each hold a name.",
            )

    def _exact_arguments(self) -> Json:
        """The arguments as Python values, with the defaults."""
        signature, found = self._callee.signature, self._by_name()
        for name, parameter in signature.parameters.items() if signature else ():
            if name in self._callee.defaults:
                found.setdefault(name, parameter.default)
        return found

    def _is_as_asked(self, asked: CachedCall) -> bool:
        """Whether the handler still has the values that it had when the body called it."""
        function, callee = self._cached_handler()
        now = self._body.host.context.fingerprint(function, callee.result)
        if now != asked.fingerprint:
            cause = f"a value that {callee.name}() reads has changed during its call"
            self._body.host.warn_once(self.line, f"{cause}, so that result is not cached.")
        return now == asked.fingerprint

    def leave_cache(self) -> None:
        """Take its result out of the cache."""
        context = self._body.host.context
        if self._asked is not None and context.cache is not None:
            context.cache.remove(self.key, self._asked, self._body.host.options.clock())

    # Making it.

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
        first = body.callables.setdefault(self._digest, (self._function, self._carried))
        if first[0] is not self._function or first[1] is not self._carried:
            self._require_one_callable(*first)
        if self._asked is not None:
            await body.number_sample(self._asked, self.branch)
        journal = body.host.context.journal
        if body.may_hold_back:
            is_recorded = journal.has_unused(self.key) and not journal.forgotten_failure_at(
                self.key
            )
            await body.hold_back(self, has_ended=is_recorded)
        position, records = 0, _NONE
        if journal.has_records:
            position, records = (
                journal.position_of(self.key),
                journal.recall(self.key, self._digest),
            )
        if records and self._asked is not None:
            records = without_undone_edits(records, self._asked)
        self._is_new = not records
        outcome = self._replay(records) if records else None
        if outcome is None:
            outcome = await self._perform(records)
        elif body.has_rivals(self.branch):
            await self._wait_for_turn(position)
        if isinstance(outcome, FailedAwait):
            assert outcome.error is not None
            if self._asked is not None:
                body.samples().give_back(self._asked)
            raise body.raising(self, outcome, outcome.error)
        if not self._may_leave_cache():
            self._asked = None  # The two refer to each other, which slows the garbage collector.
        return outcome[0]

    def _may_leave_cache(self) -> bool:
        return self._callee.can_be_undone

    async def _wait_for_turn(self, position: int) -> None:
        """The body was given this result before. A timer must not beat it now in a slow replay."""
        body = self._body
        try:
            await (body.shared_ordering or body.ordering()).wait_for_turn(self.key, position)
        except asyncio.CancelledError:
            # Earlier formats did not record which awaits were given up.
            if not body.can_move() or body.host.context.journal.first_version < 3:
                raise

    def _perform(self, records: Sequence[Keyed]) -> Awaitable[tuple[Any] | FailedAwait]:
        body = self._body
        frame = body.frame_for(self)
        frame.just_answered, body.frame.just_answered = body.frame.just_answered, False
        steps, may_block = self._make(frame, records), self.step.batch is not None
        return body.perform(self, frame, steps, is_long=may_block)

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
        if self._asked is not None and (yield from look_in_cache(context, call, self._asked)):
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
            context.log.append(self._record_of(Raw(pack(call.result[1]))))
            return self._record_failure(call, RuleError(at_line(self.line, str(error))))

    def _take_result(self, call: Call) -> tuple[Any]:
        """Log a call's result. Raises `RuleError` if it does not fit its hint."""
        assert call.result is not None
        context, output = self._body.host.context, call.result[1]
        stored = Raw(pack(output))
        result, hidden = self._take_output(
            output if type(output[VALUE]) in SCALARS else unpack(stored)
        )
        for leave_cache in self._undone:
            leave_cache()
        if self._asked is not None and call.hit is None:
            call.is_cacheable = self._is_as_asked(self._asked)
        is_shown_whole = not hidden and not Noted.any_exists and len(output) == 1
        traced = stored if is_shown_whole else shown({VALUE: output[VALUE]}, hidden)
        record_result(context, call, self._row(call, traced, None), self._record_of(stored))
        return (result,)

    def _record_of(self, stored: Raw) -> Called:
        item, carried = self._body.frame.item_labels, self._carried.digests or None
        return Called(self.key, self._digest, "ok", stored, item, carried)

    def _row(self, call: Call, output: Raw, error: str | None) -> Row:
        row = call_row(self._body.host.context, call, None if error else _OK, error)
        row.output = output
        return row

    def _take_output(self, output: Json) -> tuple[Any, Hidden]:
        """The result, and what is hidden of the output."""
        body, callee = self._body, self._callee
        hiding, marked = body.hiding, self.step.outputs.hidden
        value = output[VALUE]
        if len(output) > 1:
            marked += tuple((VALUE, *path) for path in hidden_in(output))
        values = self._values_with(value) if callee.can_be_undone else None
        result = restore_result(callee.result, output)
        hidden: Hidden = ()
        if marked or callee.result is None:
            hidden = hiding.learn({VALUE: result}, {VALUE: value}, marked)
        body.succeeded(self)
        if values is not None:
            body.undo_log = body.undo_log or UndoLog(body.visits)
            call = Undoable(callee, values, self.time, self.branch, self.key, self.leave_cache)
            body.undo_log.add(call)
        if callee.undoes is not None:
            self._note_undoing(callee.undoes)
        return result, hidden

    def _values_with(self, result: object) -> frozenset[Hashable]:
        """What an undo and its call are matched by."""
        return values_in([decode(self._payload), result]).union(self._carried.digests.items())

    def _note_undoing(self, undone: Callee) -> None:
        body: Body | None = self._body
        undo = Undo(undone, self._values_with(None), self.key, self.line)
        while body is not None:
            meant = body.undo_log.undo(undo) if body.undo_log else None
            if meant is not None:
                self._undone = [call.leave_cache for call in meant]
                return
            body = body.outer

    def _record_failure(self, call: Call, error: BaseException) -> FailedAwait:
        context, hidden = self._body.host.context, call.hidden_in(error)
        error_type, message = describe_error(error, hidden, context.mask)
        stored = Raw(encode(store_exception(error, hidden)))
        record = Raised(self.key, self._digest, error_type, message, call.frame.item_labels, stored)
        context.trace(self._row(call, NOTHING, f"{error_type}: {message}"), call.frame)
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
        body.hiding.add(stored.hidden)  # The body may put the exception's text into its own.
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
        repeats, carried = self._body.host.repeats, self._carried.digests
        return repeats.count(self.key, self.line, what, self._shown_arguments, carried)

    def _shown_arguments(self) -> Any:
        return self._body.hiding.shown(decode(self._payload), self._hidden)


def _payload_and_identity(arguments: Json) -> tuple[bytes, bytes]:
    """The second has what tells arguments with the same JSON apart, such as a time's zone."""
    payload = encode_sorted(arguments)
    extra = Noted.any_exists and distinguishing(notes_in(arguments))
    return payload, payload + encode_sorted(extra) if extra else payload
