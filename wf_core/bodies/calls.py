"""A body's call: how it is known, how the body awaits it, and what the body is given.

`calls/call.py` has what it shares with a document's call: the replay, the cache and the records.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CoroutineType, FunctionType, MethodType
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from wf_core.bodies.awaits import LATER, Await
from wf_core.bodies.body import Body
from wf_core.bodies.exceptions import StoredException, restore_exception, store_exception
from wf_core.bodies.functions import class_of_owner, code_of, name_of_lambda, signature_of
from wf_core.bodies.looking import LOOK, LOOK_AGAIN, Look, unseen_in
from wf_core.bodies.results import (
    VALUE,
    hidden_in,
    restore_result,
    store_result,
)
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.undoing import Undo, Undoable, UndoLog, values_in
from wf_core.bodies.unrecorded import origin_of_thread
from wf_core.calls.call import Call
from wf_core.calls.contents import Contents
from wf_core.data.cached_files import contents_of
from wf_core.errors import (
    CallerError,
    DamagedError,
    InvalidWorkflowError,
    RuleError,
    StoreError,
    WorkflowExecutionError,
    type_and_text,
)
from wf_core.handlers import marks
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import handler_of, is_users_wrapper
from wf_core.identity.carried import is_bare
from wf_core.identity.findings import NOTHING_CARRIED, Carried, Fingerprint
from wf_core.journal.keys import digest_of, payload_and_identity
from wf_core.journal.records import Called, Failed, Raised
from wf_core.journal.trace import NOTHING, Row, shown
from wf_core.machine.cache import CachedCall
from wf_core.machine.stops import Failure, StepError
from wf_core.old_formats import identity_of_object, implicit_arguments
from wf_core.values import Json, decode, encode, encode_sorted, in_own_order, unpack
from wf_core.values.conversion import ANY_STORABLE, Conversion, are_simple, to_json
from wf_core.values.exact import exact_identity
from wf_core.values.files import ENCODED_MARK, by_content, with_replaced
from wf_core.values.hidden import Hidden
from wf_core.values.notes import SCALARS, Noted
from wf_core.values.noting import UNCHECKED, add_notes

T = TypeVar("T")

# The code at these paths calls a handler for the user, as a loop's body or through `threaded`.
# Messages then name the body's line instead.
_CALLS_FOR_USERS: Final = (marks.__file__, __file__.removesuffix("calls.py"))


def call_handler(
    body: Body,
    callee: Callee,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Json,
    line: Line,
    is_blocking: bool,
) -> Coroutine[Any, Any, Any]:
    """Call a `@node` function that the body has called by its name."""
    if line[0].startswith(_CALLS_FOR_USERS):
        line = body.line
    if is_blocking:
        refuse_on_thread_of_body(callee.name)
        name = callee.name
        cause = f"{name}() is not async, so this call would not be recorded."
        raise body.host.mistake(line, f"{cause} Write `await wf.call({name}, …)`.")
    if type(function) is not MethodType:
        function = callee.function or function
    step, kind = body.steps.of_call(callee), BatchedCall if callee.batch else BodyCall
    call = kind(body.new_await(step, line), body.context, step)
    return call.prepare(body, callee, function, args, kwargs)


def refuse_on_thread_of_body(name: str) -> None:
    """Refuse a call of a handler on a thread that a body has started. It cannot be recorded."""
    origin = origin_of_thread()
    if origin is not None and isinstance(origin.body, Body):
        raise origin.body.host.mistake(
            origin.line or origin.body.line,
            f"{name}() is called on a thread that the body has started here, so each resume would "
            f"call it again. Write `await wf.call({name}, …)`.",
        )


def call_any(
    body: Body, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Json, line: Line
) -> Coroutine[Any, Any, Any]:
    """Call any function. One that is not known to be async runs on a thread."""
    while isinstance(function, functools.partial):
        args, kwargs = function.args + args, function.keywords | kwargs
        function = function.func
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        cause = (
            f"wf.call was given a {type(function).__name__}. Write `wf.call(function, argument)`."
        )
        raise body.host.mistake(line, cause)
    handler = handler_of(function)
    callee = handler.callee
    if callee is None:
        try:
            callee = body.steps.callee_of(function, body.context.journal.rules)
        except InvalidWorkflowError as error:
            raise body.host.mistake(line, str(error)) from None
    if callee.job is not None:
        made: Coroutine[Any, Any, Any] = function(*args, **kwargs)
        return made
    if callee.is_source:
        cause = f"{callee.name}() is a source."
        raise body.host.mistake(line, f"{cause} Write `wf.foreach({callee.name}(…), …)`.")
    if callee.batch and is_users_wrapper(function):
        cause = f"wf.call was given a wrapper around {callee.name}(), so no batch could be formed."
        raise body.host.mistake(line, f"{cause} Put that decorator below @node.")
    step = body.steps.of_call(callee, not handler.is_async)
    has_defaults = any(getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__"))
    if handler.callee is None and callee.signature is not None and has_defaults:
        # Each closure has defaults of its own.
        callee = dataclasses.replace(callee, signature=signature_of(function))
    call = (BatchedCall if callee.batch else BodyCall)(
        body.new_await(step, line), body.context, step
    )
    return call.prepare(body, callee, function, args, kwargs)


@dataclass(slots=True, eq=False, repr=False)
class BodyCall(Call):
    """Its `value` is what the body is given, and its `failure` a `FailedAwait`."""

    frame: Await
    body: Body = LATER
    callee: Callee = LATER
    function: Any = None
    # The arguments as JSON, with the defaults, and what they add to the digest. A source that must
    # be read again also adds `rereading`.
    arguments: Json = LATER
    identity: bytes = b""
    rereading: bytes = b""
    carried: Carried = NOTHING_CARRIED
    # What each attempt copies its arguments from: JSON, or else a deep copy. Scalars need none.
    _snapshot: Any = None
    _is_snapshot_fixed: bool = False
    _hidden_in_result: Hidden = ()
    # For each call that it may have undone: what takes that out of the cache.
    _undone: Sequence[Callable[[], None]] = ()

    def prepare(
        self,
        body: Body,
        callee: Callee,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Json,
    ) -> Coroutine[Any, Any, Any]:
        """Take the arguments as they are now, and give the coroutine that makes the call."""
        self.body, self.callee, self.function = body, callee, function
        context, self.hidden = self.context, self.step.hidden_in_payload
        try:
            arguments = callee.by_name(args, kwargs)
            if self.hidden or not are_simple(arguments.values()):
                arguments = self._converted(arguments, args, kwargs)
            else:
                self._snapshot, self._is_snapshot_fixed = (args, kwargs), True
        except (TypeError, RuleError) as error:
            raise self._refusal(error) from None
        self.arguments = {**callee.defaults, **arguments} if callee.defaults else arguments
        self.payload, self.identity = payload_and_identity(self.arguments)
        if ENCODED_MARK in self.payload and unseen_in(self._snapshot):
            body.not_awaited[self.frame] = coroutine = self._run_after_looks()
            return coroutine
        if context.journal.rules.has_implicit_arguments:
            self.digest = self._digest_in_format_2()
        else:
            carried = b"" if is_bare(function) else self._take_carried()
            start = self.step.signature + self.frame.item_digest
            self.digest = digest_of(start + self.identity + carried + self.rereading)
        if callee.cache is not None and context.cache is not None:
            self.asked = self._for_cache()
        if self.asked is not None and (
            self.asked.fingerprint.files or type(self._snapshot) is tuple
        ):
            self.contents = self._contents()
        body.not_awaited[self.frame] = coroutine = self.run()
        return coroutine

    async def _run_after_looks(self) -> Any:
        self.body.not_awaited.pop(self.frame, None)
        args, kwargs = await with_files_seen(self.body, self.frame.line, self._snapshot)
        return await self.prepare(self.body, self.callee, self.function, args, kwargs)

    def _contents(self) -> Contents | None:
        return contents_of(self, self._exact_arguments())

    async def run(self) -> Any:
        body, frame, journal = self.body, self.frame, self.context.journal
        await body.assign_key(frame, f"{self.step.label}@{self.digest}")
        self.key = key = frame.key
        first = body.callables.setdefault(self.digest, (self.function, self.carried))
        if first[0] is not self.function or first[1] is not self.carried:
            self._require_one_callable(*first)
        if self.asked is not None:
            await body.number_sample(self.asked, frame.branch)
        if body.gates or journal.lost_races:
            await body.hold_back(frame, has_ended=journal.has_ended(key))
        position = self._replay() if journal.has_records else None
        if position is None:
            await self.wait_until_made()
        elif body.has_rivals(frame.branch):
            await self._wait_for_turn(position)
        if self.failure is not None:
            if self.asked is not None:
                body.samples().give_back(self.asked)
            raise body.raising(frame, self.failure, self.failure.error)
        if self.asked is not None and not self.may_leave_cache():
            # They refer back to this call, and such a circle slows the garbage collector.
            self.asked = self.cache_key = self.contents = None
        return self.value

    def _replay(self) -> int | None:
        """If a record has ended the call: its position in the journal."""
        host, journal = self.body.host, self.context.journal
        position, records = journal.position_of(self.key), journal.recall(self.key, self.digest)
        if not records:
            return None
        host.repeats.uncount(self.key)
        host.watcher.events += 1
        try:
            return position if self.replay(records) else None
        except StoreError as damage:
            host.stop_for_crash(damage)
            raise

    async def _wait_for_turn(self, position: int) -> None:
        """The body was given this result before. A timer must not beat it now in a slow replay."""
        body = self.body
        try:
            await (body.shared_ordering or body.ordering()).wait_for_turn(self.key, position)
        except asyncio.CancelledError:
            if not body.can_move() or self.context.journal.rules.has_no_lost_races:
                raise

    async def wait_until_made(self) -> None:
        """Have the call made. If this is cancelled, one that has started still runs to its end."""
        body, frame = self.body, self.frame
        if body.frame.just_answered:
            frame.just_answered, body.frame.just_answered = True, False
        is_batched = not self.takes_turn
        may_skip_queue = not is_batched and self.asked is None and self.earlier is None
        try:
            await body.start(frame, self if may_skip_queue else self.make(), is_long=is_batched)
        except asyncio.CancelledError as error:
            body.give_up(frame, error)
            raise

    # What the call is known by.

    def _converted(self, given: Json, args: tuple[Any, ...], kwargs: Json) -> Json:
        conversion = Conversion(self.callee.classes)
        arguments: Json = conversion.run(given, "its argument")
        if conversion.was_json:
            given = arguments
            self._is_snapshot_fixed = SCALARS.issuperset(map(type, arguments.values()))
            self._snapshot = (args, kwargs) if self._is_snapshot_fixed else encode((args, kwargs))
        else:
            arguments = add_notes(given, arguments, UNCHECKED)
            self._snapshot = copy.deepcopy((args, kwargs))
        if self.hidden or not conversion.was_json:
            self.hidden = self.body.hiding.learn(given, arguments, self.hidden)
        return arguments

    def _refusal(self, error: Exception) -> Exception:
        """A bad value, such as NaN, fails only its item. A mistake in the code stops the run."""
        cause = str(error).replace("its argument.", "its argument ").rstrip(".")
        message, line = f"{self.callee.name}() cannot be called so: {cause}.", self.frame.line
        if isinstance(error, RuleError):
            if error.refused_class is None:
                return RuleError(at_line(line, message))
            if error.refused_class is CoroutineType:
                what = message.partition(", which")[0]
                message = f"{what}. Put `await` before the call that gives it."
            else:
                message += (
                    " Reach a client from inside the function, or through wf.context().resources."
                )
        return self.body.host.mistake(line, message)

    def _take_carried(self) -> bytes:
        """What the callable adds to the call's identity."""
        function = self.function
        self.carried = carried = self.body.host.options.inspector.carried_by(function)
        identity, self.carried_digests = carried.identity, carried.digests or None
        if type(function) is not FunctionType:
            identity += class_of_owner(function).encode()
        elif function.__name__ == "<lambda>":
            identity += name_of_lambda(self.context, function.__code__).encode()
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
        if hidden := self.body.hiding.learn(kept, converted):
            self.hidden += hidden
        self.payload = encode_sorted({**converted, **self.arguments})

    def _digest_in_format_2(self) -> str:
        """A lambda may have been recorded by another version of Python, which spelled it so."""
        digests, start = [], self.step.signature + self.frame.item_digest
        for as_python_3_11 in (False, True):
            self.payload, identity = self._in_format_2(as_python_3_11=as_python_3_11)
            digests.append(digest := digest_of(start + identity + self.rereading))
            key = f"{self.frame.id}:{self.step.label}@{digest}"
            if digest in self.body.callables or self.context.journal.has_unused(key):
                return digest
        return digests[0]

    def _in_format_2(self, *, as_python_3_11: bool = False) -> tuple[bytes, bytes]:
        if self.function is self.callee.function:
            return payload_and_identity(self.arguments)
        implicit = implicit_arguments(self.function, as_python_3_11=as_python_3_11)
        return payload_and_identity({**implicit, **self.arguments})

    def _require_one_callable(self, first: Callable[..., Any], carried: Carried) -> None:
        """Refuse an equal call of another callable, as a resume could swap their results."""
        name, host = self.callee.name, self.body.host
        if code_of(first) != code_of(self.function):
            cause = f'two functions named "{name}" are called with the same arguments.'
            raise host.mistake(self.frame.line, f"{cause} Give one @node(name=…).")
        difference = self.carried.uncounted.first_difference(carried.uncounted)
        if difference is not None:
            raise host.mistake(
                self.frame.line,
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
        name = b"body " + encode_sorted(self.callee.name) + callee.version
        owner = class_of_owner(self.function).encode()
        identity = name + owner + self.identity
        if not self._is_snapshot_fixed or self.callee.defaults:
            exact = exact_identity(self._exact_arguments())
            identity += by_content(exact + in_own_order(self.arguments))
        fingerprint = self.context.fingerprint(function, callee.result)
        if fingerprint.uncounted:
            self._require_one_handler(fingerprint)

        def in_schema_1() -> tuple[bytes, bytes]:
            of_owner: Json = {}
            if isinstance(self.function, MethodType):
                of_owner["self"] = identity_of_object(self.function.__self__)
            exact = exact_identity(self._exact_arguments() | of_owner)
            return name + self._in_format_2()[1] + exact, exact_identity(of_owner)

        asked = CachedCall(self.callee.name, callee.cache, identity, fingerprint, in_schema_1)
        if self.context.journal.rules.has_implicit_arguments:
            # The old entry is that of the first object, even if this run only replays its call.
            of_callable = name, in_schema_1()[1], callee.cache.bound_in_schema_1
            first = self.body.steps.cached(of_callable, lambda: fingerprint)
            if first.carried != fingerprint.carried:
                asked.in_schema_1 = lambda: (b"", fingerprint.carried.encode())
        return asked

    def _cached_handler(self) -> tuple[Callable[..., Any], Callee]:
        """The run's registry may have another handler of this name."""
        given = self.body.steps.overrides.get(self.callee.name)
        if given is None or given.callee is None or given.callee is self.callee:
            return self.function, self.callee
        return given.callee.function or self.function, given.callee

    def _require_one_handler(self, fingerprint: Fingerprint) -> None:
        """Refuse two handlers, or two objects, whose results the cache could not tell apart."""
        name = self.callee.name
        known_as = name, self.callee.version, class_of_owner(self.function)
        first = self.body.host.first_cached(known_as, fingerprint)
        difference = fingerprint.uncounted.first_difference(first.uncounted)
        if difference is not None:
            raise self.body.host.mistake(
                self.frame.line,
                f'two cached handlers named "{name}" differ only in {difference}, so the cache '
                "cannot tell them apart. Use one and pass what differs, or have each hold a name.",
            )

    def _exact_arguments(self) -> Json:
        """The arguments as Python values, with the defaults."""
        signature, found = self.callee.signature, self._by_name()
        for name, parameter in signature.parameters.items() if signature else ():
            if name in self.callee.defaults:
                found.setdefault(name, parameter.default)
        return found

    def is_as_asked(self, asked: CachedCall) -> bool:
        """Whether the handler still has the values that it had when the body called it."""
        function, callee = self._cached_handler()
        now = self.context.fingerprint(function, callee.result)
        if now != asked.fingerprint:
            cause = f"a value that {callee.name}() reads has changed during its call"
            self.body.host.warn_once(self.frame.line, f"{cause}, so that result is not cached.")
        return now == asked.fingerprint

    def leave_cache(self) -> None:
        """Take its result out of the cache."""
        context = self.context
        if self.asked is not None and context.cache is not None:
            for asked in [self.asked] if self.contents is None else self.contents.all_asked():
                context.cache.remove(self.key, asked, self.body.host.options.clock())

    def may_leave_cache(self) -> bool:
        return self.callee.can_be_undone

    # What its attempts use.

    def invoke(self, context: Any) -> Any:
        args, kwargs = self._snapshot if self._is_snapshot_fixed else self._copy_arguments()
        function, callee, body = self.function, self.callee, self.body
        if body.host.options.fakes or body.steps.overrides:
            function, callee = self._replacement()
        if callee.contexts:
            contexts = dict.fromkeys(callee.contexts, context)
            return function(**self.callee.by_name(tuple(args), kwargs), **contexts)
        return function(*args, **kwargs)

    def estimate_tokens(self) -> object:
        return 0 if self.callee.tokens is None else self.callee.tokens(self._by_name())

    def _by_name(self) -> Json:
        args, kwargs = self._copy_arguments()
        return self.callee.by_name(tuple(args), kwargs)

    def _copy_arguments(self) -> Any:
        snapshot = self._snapshot
        if self._is_snapshot_fixed:
            return snapshot
        return decode(snapshot) if type(snapshot) is bytes else copy.deepcopy(snapshot)

    def _replacement(self) -> tuple[Callable[..., Any], Callee]:
        """The fake that a test has given, or the handler of this name in the run's registry."""
        body, callee = self.body, self.callee
        for original, fake in body.host.options.fakes.items():
            if original == self.function or handler_of(original).callee is callee:
                return fake, callee
        given = body.steps.overrides.get(callee.name)
        if given is None or callee.function is None or given.callee is callee:
            return self.function, callee
        if given.callee is None or given.callee.function is None:
            cause = f'the registry has a plain function for "{callee.name}".'
            raise CallerError(
                at_line(self.frame.line, f"{cause} Mark it @node, or use wf_core.testing.")
            )
        return given.callee.function, given.callee

    def result_of(self, returned: Any) -> tuple[str, Any]:
        return "ok", store_result(self.callee.result, returned)

    def is_wanted(self) -> bool:
        return not self.frame.future.cancelled()

    def count_if_paid_before(self) -> None:
        if self.earlier is not None:
            return
        what, repeats = f"this call of {self.callee.name}()", self.body.host.repeats
        if not repeats.count(self.key, self.frame.line, what, self._shown, self.carried.digests):
            Call.count_if_paid_before(self)

    def _shown(self) -> Any:
        return self.body.hiding.shown(decode(self.payload), self.hidden)

    # What the body is given.

    def use(self, outcome: str, output: Any, row: Row) -> None:
        # The body gets a copy from the stored form, just as it does on a replay.
        try:
            self.take_output(output if type(output[VALUE]) in SCALARS else unpack(row.output))
        except (RuleError, WorkflowExecutionError):
            raise
        except Exception as error:  # A validator may raise anything. The result is kept even so.
            cause = ": ".join(type_and_text(error))
            raise RuleError(f"result cannot be checked, as its model raised {cause}.") from error
        for leave_cache in self._undone:
            leave_cache()
        if self.asked is not None and self.hit is None:
            self.is_cacheable = self.is_as_asked(self.asked)
        if self._hidden_in_result or Noted.any_exists or len(output) > 1:
            row.output = shown({VALUE: output[VALUE]}, self._hidden_in_result)

    def reuse(self, record: Called) -> bool:
        try:
            self.take_output(unpack(record.output))
        except RuleError:
            return False
        return True

    def take_output(self, output: Json) -> None:
        """Set `value`. Raises `RuleError` if the output does not fit the handler's hint."""
        body, callee, frame = self.body, self.callee, self.frame
        value, marked = output[VALUE], self.step.hidden_in_output
        if len(output) > 1:
            marked += tuple((VALUE, *path) for path in hidden_in(output))
        values = self._values_with(value) if callee.can_be_undone else None
        self.value = result = restore_result(callee.result, output)
        if marked or callee.result is None:
            self._hidden_in_result = body.hiding.learn({VALUE: result}, {VALUE: value}, marked)
        body.succeeded(frame)
        if values is not None:
            body.undo_log = body.undo_log or UndoLog(body.visits)
            call = Undoable(callee, values, frame.time, frame.branch, self.key, self.leave_cache)
            body.undo_log.add(call)
        if callee.undoes is not None:
            self._note_undoing(callee.undoes)

    def _values_with(self, result: object) -> frozenset[Hashable]:
        """What an undo and its call are matched by."""
        return values_in([decode(self.payload), result]).union(self.carried.digests.items())

    def _note_undoing(self, undone: Callee) -> None:
        body: Body | None = self.body
        undo = Undo(undone, self._values_with(None), self.key, self.frame.line)
        while body is not None:
            meant = body.undo_log.undo(undo) if body.undo_log else None
            if meant is not None:
                self._undone = [call.leave_cache for call in meant]
                return
            body = body.outer

    def record_failure(self, error: BaseException, refused: Called | None) -> None:
        if refused is not None:
            error = RuleError(at_line(self.frame.line, str(error)))
        Call.record_failure(self, error, refused)

    def record_of_failure(
        self, failed: Failed, error: BaseException, hidden: Sequence[str]
    ) -> Failed:
        return Raised(**asdict(failed), exception=Raw(encode(store_exception(error, hidden))))

    def take_failure(
        self, record: Failed, cause: BaseException | None, hidden: Sequence[str]
    ) -> None:
        assert isinstance(record, Raised)
        body = self.body
        try:
            stored = msgspec.json.decode(record.exception, type=StoredException)
        except ValueError as damage:
            raise DamagedError(
                f"A stored failure is damaged: {damage}. Start the run over."
            ) from None
        body.hiding.add(stored.hidden)  # The body may put the exception's text into its own.
        self.failure = failed = body.failed(self.frame)
        failed.error = restore_exception(stored)
        passing = self.passing_cause(cause or failed.error, is_replayed=cause is None)
        cause = cause or StepError(record.error_type, record.message)
        failed.failure = Failure(
            body.frame, self.step.id, record.error_type, record.message, cause, hidden, (), passing
        )
        self.context.stats.errors[self.step] += 1


class _FreeCall(BodyCall):
    __slots__ = ()
    is_counted = False

    def count_repeat(self) -> None:
        pass

    def count_if_paid_before(self) -> None:
        pass

    def use(self, outcome: str, output: Any, row: Row) -> None:
        BodyCall.use(self, outcome, output, row)
        row.output = NOTHING  # The file may be a hidden one.


def call_for_file(body: Body, line: Line, callee: Callee, *arguments: object) -> tuple[Call, Any]:
    """Gives the call, and the coroutine that makes it."""
    step = body.steps.of_call(callee, is_threaded=True)
    call = _FreeCall(body.new_await(step, line), body.context, step, is_paid=True)
    assert callee.function is not None
    return call, call.prepare(body, callee, callee.function, arguments, {})


async def with_files_seen(body: Body, line: Line, value: T) -> T:
    """A copy in which each file has its checksum."""
    seen = {}
    for file in unseen_in(value):
        outer = body.outer
        while outer is not None and not (id(file) in outer.looks and outer.looks[id(file)].seen):
            outer = outer.outer
        look = (outer or body).looks.setdefault(id(file), Look(file))
        async with look.lock:
            if look.seen is None:
                call, looking = call_for_file(body, line, LOOK, file._url)
                found = await looking
                look.retry_key = f"{call.key}:again"
                if salt := body.context.journal.salts.get(look.retry_key):
                    again = call_for_file(body, line, LOOK_AGAIN, file._url, salt.decode())[1]
                    found = await again or found
                look.seen = file._with(*found)
        seen[id(file)] = look.seen
    return with_replaced(value, seen)


class BatchedCall(BodyCall):
    """A call of a batch handler, and so an `Element`. It joins a batch instead of the queue."""

    __slots__ = ()
    takes_turn = False

    def begin(self) -> bool:
        self.body.host.dispatcher.batches.add(self, self.context.now)
        return True

    def batch_key(self) -> Hashable:
        first, owner = self._first(), id(getattr(self.function, "__self__", None))
        others = {name: value for name, value in self.arguments.items() if name != first}
        if not others:
            return self.callee, owner
        exact = {name: value for name, value in self._exact_arguments().items() if name != first}
        identity = encode_sorted(others) + exact_identity(exact) + in_own_order(others)
        return self.callee, owner, identity

    def invoke_batch(self, elements: Sequence[BatchedCall], context: Any) -> Any:
        function, callee = self._replacement()
        if function is self.function:
            function = self._function_of_lists(callee)
        return function(**self._arguments_of(elements), **dict.fromkeys(callee.contexts, context))

    def estimate_batch(self, elements: Sequence[BatchedCall]) -> object:
        estimate = self.callee.tokens
        return 0 if estimate is None else estimate(self._arguments_of(elements))

    def _function_of_lists(self, callee: Callee) -> Callable[..., Any]:
        assert callee.function is not None
        if isinstance(self.function, MethodType) and self.function != callee.function:
            return MethodType(callee.function, self.function.__self__)
        return callee.function

    def _arguments_of(self, elements: Sequence[BatchedCall]) -> Json:
        first = self._first()
        return self._by_name() | {first: [element._by_name()[first] for element in elements]}

    def _first(self) -> str:
        assert self.callee.signature is not None
        return next(iter(self.callee.signature.parameters))
