"""Python that the builder cannot honour is refused at its line. All other Python still builds."""

import functools
import inspect
import time
from contextlib import contextmanager, suppress

import pytest
from pydantic import BaseModel

import wf_core as wf
from wf_core import flow, node


class Page(BaseModel):
    cursor: str | None = None
    size: int = 0


@node
def read(cursor: str | None = None) -> Page:
    return Page(size=len(cursor or ""))


@node
def same(value):
    return value


REFUSED = []


def refused(remedy):
    return lambda function: REFUSED.append(pytest.param(function, remedy, id=function.__name__))


@refused("flow.assign()")
def assignment_under_when(n: int):
    route = "auto"
    with flow.when(n > 1):
        route = "review"  # here
    same(route)


@refused("flow.assign()")
def assignment_in_both_branches(n: int):
    with flow.when(n > 1):
        route = "review"
    with flow.otherwise():
        route = "auto"  # here
    return {"route": route}


@refused("flow.assign()")
def first_assignment_under_when(n: int):
    with flow.when(n > 1):
        route = "review"  # here
    same(route)


@refused("flow.assign()")
def assignment_that_may_be_replaced(n: int):
    route = "auto"
    with flow.when(n > 1):
        route = "review"  # here
    if SKIP:
        route = "skip"
    same(route)


class Settings:
    route = "auto"


@refused("flow.assign()")
def assignment_to_an_attribute(n: int):
    settings = Settings()
    with flow.when(n > 1):
        settings.route = "review"  # here
    same(settings.route)


@refused("flow.assign()")
def choosing_between_earlier_values(one: int, other: int):
    larger = one
    with flow.when(other > one):
        larger = other  # here
    return {"larger": larger}


@refused("flow.assign()")
def changing_a_dict_under_when(n: int):
    options = {"nested": {}}
    with flow.when(n > 1):
        options["nested"]["model"] = "large"  # here
    same(options)


@refused("keep()")
def appending_in_a_loop(items: list[int]):
    found = []
    with flow.foreach(items) as each:
        found.append(same(each.item))  # here


@refused("no round sees")
def counting_in_a_loop(items: list[int]):
    count = 0
    with flow.foreach(items):
        count += 1  # here
        same(count)


@refused("no round sees")
def carrying_a_result_to_the_next_round():
    cursor = None
    with flow.repeat() as cycle:
        page = read(cursor)
        cycle.exit_when(page.size == 0)
        cursor = page.cursor  # here


@contextmanager
def unless(test):
    with flow.when(~test):
        yield


@refused("flow.assign()")
def assignment_under_a_users_own_block(n: int):
    route = "auto"
    with unless(n > 1):
        route = "review"  # here
    same(route)


@refused("flow.otherwise()")
def early_return(n: int):
    with flow.when(n > 1):
        return {"route": "review"}  # here
    return {"route": same("auto")}


@refused("flow.otherwise()")
def early_return_in_a_helper(n: int):
    def route():
        with flow.when(n > 1):
            return "review"  # here

    same(route())


@refused("`continue`")
def continue_under_when(n: int):
    for limit in (1, 2):
        with flow.when(n > limit):
            continue  # here
        same(limit)


@refused("@node function")
def raise_under_when(n: int):
    with flow.when(n > 1):
        raise ValueError("too large")  # here


@refused("flow.wait")
def sleeping_in_a_cycle():
    with flow.repeat() as cycle:
        cycle.exit_when(read().size > 0)
        time.sleep(60)  # here


@refused("inside the @node function")
def fallback():
    try:  # here
        page = read("large")
    except Exception:
        page = read("small")
    return page


@refused("`finally`")
def clean_up():
    try:  # here
        read("reserve")
    finally:
        read("release")


@refused("suppress()")
def suppressing():
    with suppress(OSError):  # here
        read()


@refused("cannot compute")
def catching_the_builders_own_refusal(text: str):
    try:
        number = int(text)  # here
    except ValueError:
        number = 0
    same(number)


@refused("== None")
def is_none():
    cursor = read().cursor
    if cursor is None:  # here
        cursor = same("start")
    read(cursor)


@refused("== None")
def is_not_none_after_the_last_step():
    return {"has_more": read().cursor is not None}  # here


@refused("`is`")
def is_true(flag: bool):
    same("yes" if flag is True else "no")  # here


@refused("isinstance()")
def instance_test(value: int | str):
    same(isinstance(value, int))  # here


@refused("`match`")
def matching():
    match read():  # here
        case Page():
            same(1)


@refused("make the text there")
def text_from_a_list(n: int):
    same(f"numbers: {[n]}")  # here


@refused("flow.assign(result.field")
def setting_a_field():
    read().size = 1  # here


@refused("with flow.when(…):")
def if_in_place_of_with(n: int):
    if flow.when(n > 1):  # here
        same(n)


@refused("with flow.when(…):")
def a_block_that_is_never_entered(n: int):
    flow.when(n > 1)  # here
    same(n)


@refused(".outcome")
def comparing_a_whole_reply():
    if flow.ask("approve", outcomes=["yes", "no"]) == "yes":  # here
        same(1)


@refused("cannot compute")
def looking_up_by_a_result(size: str):
    same({"small": 1}.get(size))  # here


@pytest.mark.parametrize(("function", "remedy"), REFUSED)
def test_it_is_refused_at_the_users_line_with_what_to_write(function, remedy):
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    with pytest.raises(wf.WorkflowExecutionError) as raised:
        flow.workflow(function)
    assert str(raised.value).startswith(f"{__file__}:{line}: ")
    assert remedy in str(raised.value)


def names_used_again(n: int):
    label = same("before")
    with flow.when(n > 1):
        label = "large"
        same(label)
    with flow.otherwise():
        label = "small"
        same([label.upper() for label in "ab"])
    label = same("after")
    return {"got": label}


def python_loops_around_and_inside_blocks(n: int):
    kept = {}
    for name in ("a", "b"):
        with flow.foreach([1, 2]) as each:
            row = []
            for index in range(3):
                if index == 2:
                    break
                value = same(index)
                row.append(value)
            suffix = "!"
            each.keep([name, suffix, *row])
        kept[name] = each.results[0]
    return {"got": kept["b"]}


def a_result_of_the_last_round(n: int):
    page = read("first")
    with flow.repeat() as cycle:
        page = read("again")
        cycle.exit_when(page.size > 0)
    return {"got": page.size}


def try_around_settings(n: int):
    try:
        model = {}["model"]
    except KeyError:
        model = "default"
    try:
        got = same(model)
    except KeyError:
        raise
    finally:
        model = None
    return {"got": got}


SKIP = False


def helpers(n: int):
    def with_default(value=None):
        if value is None:
            value = read().cursor
        return same(value)

    def notify():
        with flow.when(n > 1):
            if SKIP:
                return None
            return same("sent")

    def first(items):
        return same(items[0]) if isinstance(items, list) else same(items)

    with_default(), notify()
    return {"got": [with_default(n), first(n), first([7]), n is None]}


def settings_decide(n: int):
    def each_same(items):
        with flow.foreach(items) as each:
            each.keep(same(each.item))
            return each

    for language in ("en", "fr"):
        with flow.when(n > 1):
            if language == "de":
                continue
            same(language)
    chosen = []
    if isinstance(chosen, list):
        chosen = n
    try:
        return {"got": each_same([chosen]).results}
    except Exception:
        print("could not build")
        raise


def logged(function):
    @functools.wraps(function)
    def wrapper(**arguments):
        try:
            return function(**arguments)
        except OSError:
            return None

    return wrapper


@logged
def decorated(n: int):
    return {"got": same(n)}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (names_used_again, "after"),
        (python_loops_around_and_inside_blocks, ["b", "!", 0, 1]),
        (a_result_of_the_last_round, 5),
        (try_around_settings, "default"),
        (helpers, [2, 2, 7, False]),
        (decorated, 2),
        (settings_decide, [2]),
    ],
)
def test_python_that_means_what_it_says_still_builds(function, expected):
    assert wf.execute_workflow(flow.workflow(function), {"n": 2}).output == {"got": expected}
