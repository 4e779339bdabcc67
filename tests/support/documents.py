"""Short ways to write workflow documents, and to run them on either runtime."""

import asyncio
import json

import wf_core as wf

APPEND = {"type": "array", "reducer": "wf.std.append"}


def call(step_id, handler=None, to=None, **fields):
    """A node step whose payload is `{"value": …}`, and whose output's `value` goes to `to`."""
    read = fields.pop("read", "context.loop_item")
    return {
        "id": step_id,
        "type": "node",
        "node": handler or step_id,
        "input": [{"target": "value", "path": read}] if read else [],
        "output": [{"source": "value", "target": to}] if to else [],
        **fields,
    }


def ask(step_id, to=None, read="context.loop_item", **fields):
    return {
        "id": step_id,
        "type": "interrupt",
        "kind": "review",
        "request": [{"target": "value", "path": read}] if read else [],
        "resume": [{"source": "value", "target": to}] if to else [],
        **fields,
    }


def loop(step_id, body, over="input.items", active=None, on_error=None, key=None, **window):
    """A foreach, with its body under `body` for `document` to unfold."""
    step = {"id": step_id, "type": "foreach", "over": over, "as": step_id, "body": body}
    if active:
        step |= {"mode": "concurrent", "concurrent": {"max_active": active, **window}}
    if on_error == "collect":
        on_error = {"action": "collect", "collect_to": "state.errors"}
    return {**step, "item_error": on_error, "key": key}


def fork(step_id, **branches):
    return {"id": step_id, "type": "fork", "branches": list(branches), "bodies": branches}


_OUTCOMES = {"node": ["ok"], "subgraph": ["ok"], "interrupt": ["submitted"]}


def document(*steps, state=None, name="test", **fields):
    """The steps in a row. The state's fields are the output."""
    state = {"seen": APPEND, "errors": APPEND} if state is None else state
    nodes, edges = [], []

    def chain(row, last, slot=None):
        for step, after in zip(row, [*(s["id"] for s in row[1:]), last], strict=True):
            step, edge = dict(step), {"to": after, "slot": slot if after == last else None}
            nodes.append(step)
            source, outcomes = step["id"], step.get("outcomes") or _OUTCOMES.get(step["type"])
            if body := step.pop("body", None):
                edges.append({"from": source, "outcome": "loop", "to": body[0]["id"]})
                chain(body, source)
                outcomes = ["done", "completed_with_errors"]
            if bodies := step.pop("bodies", None):
                gather = f"{source}_gather"
                for branch, body in bodies.items():
                    edges.append({"from": source, "outcome": branch, "to": body[0]["id"]})
                    chain(body, gather, branch)
                nodes.append({"id": gather, "type": "gather", "slots": list(bodies)})
                source = gather
            edges.extend({"from": source, "outcome": o, **edge} for o in outcomes or ["done"])

    chain(steps, wf.END)
    return {
        "name": name,
        "state_schema": {"type": "object", "properties": state},
        "output_schema": {"type": "object", "properties": {field: {} for field in state}},
        "start": steps[0]["id"],
        "nodes": nodes,
        "edges": edges,
        **fields,
    }


def echo(payload, _ctx):
    return payload


def through_json(run):
    return wf.load_run_state(json.loads(json.dumps(wf.dump_run_state(run))))


class Runtime:
    """Runs on the sync or the async runtime. A run that fails is returned."""

    def __init__(self, name):
        self.name = name

    def execute(self, *args, **options):
        return self._call("execute_workflow", *args, **options)

    def resume(self, *args, **options):
        return self._call("resume_workflow", *args, **options)

    def _call(self, function, *args, **options):
        if self.name == "async":
            return asyncio.run(getattr(wf, f"{function}_result_async")(*args, **options))
        try:
            return getattr(wf, function)(*args, **options)
        except wf.WorkflowExecutionError as error:
            if error.__traceback__ and error.run and error.run.error == str(error):
                return error.run
            raise


SYNC, ASYNC = Runtime("sync"), Runtime("async")


class Calls(list):
    """A handler that echoes, and lists the values that it was called with."""

    def __init__(self, refuses=()):
        super().__init__()
        self.refuses = set(refuses)
        self.keys = []

    def __call__(self, payload, ctx):
        self.append(payload.get("value"))
        self.keys.append(ctx.idempotency_key)
        if self.refuses and payload["value"] in self.refuses:
            raise ValueError(f"refused {payload['value']}")
        return payload


class Gauge:
    """Counts how many callers are inside it at once."""

    def __init__(self):
        self.now = self.peak = 0

    def __enter__(self):
        self.now += 1
        self.peak = max(self.peak, self.now)

    def __exit__(self, *_):
        self.now -= 1


def typed(step_id, handler=None, whole=False, **arguments):
    """A step that calls a `@node` function, whose result becomes `state.<step_id>`.

    An argument is a path, or a binding such as `{"value": 1}`. `payload` is all of the payload.
    Say `whole` if the result is an object.
    """
    given = [
        {"target": "." if name == "payload" else name} | ({"path": a} if type(a) is str else a)
        for name, a in arguments.items()
    ]
    output = [{"source": "." if whole else "value", "target": f"state.{step_id}"}]
    return call(step_id, handler, input=given, output=output)


def typed_document(*steps, **fields):
    """A document whose state has a field for each of its steps, as `typed` needs."""
    ids = [inner["id"] for step in steps for inner in (step, *step.get("body", ()))]
    return document(*steps, state={"seen": APPEND} | {name: {} for name in ids}, **fields)
