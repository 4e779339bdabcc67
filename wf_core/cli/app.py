"""The commands and their arguments. Each imports its work itself, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from wf_core.errors import WorkflowExecutionError

app = typer.Typer(
    help="Validate, run, inspect and draw workflows. None of this needs Airflow.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

WorkflowName = Annotated[
    str, typer.Argument(metavar="WORKFLOW", help="A JSON or YAML file, or FILE.py[:NAME].")
]
Handlers = Annotated[Path | None, typer.Option(help="The Python file that has the handlers.")]
Store = Annotated[str | None, typer.Option(help="The run's folder or URL. Default: in .wf-runs/.")]
Budget = Annotated[int | None, typer.Option(min=1, help="How many calls may be in flight.")]
MaxCost = Annotated[
    float | None, typer.Option(min=0, max=1e300, help="Stop once this much is spent.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Store each result before going on.")]
Database = Annotated[
    str | None,
    typer.Option(help="A URL or a file for the cache and the rate limits. Default: in .wf-runs/."),
]
RefreshCache = Annotated[
    bool, typer.Option("--refresh-cache", help="Bypass the cache, and replace what it holds.")
]
SampleSize = Annotated[
    int | None, typer.Option(min=1, help="Run so many items, and forecast the cost of all.")
]
OneItem = Annotated[
    str | None, typer.Option(metavar="KEY", help="Run only this item of the first loop.")
]


@app.command()
def validate(workflow: WorkflowName, handlers: Handlers = None) -> None:
    """Report every fault of a workflow."""
    from wf_core.cli.sources import load

    print(f'"{load(workflow, handlers).validated().name}" is valid.')


@app.command()
def run(
    workflow: WorkflowName,
    handlers: Handlers = None,
    input: Annotated[str, typer.Option(help="A JSON or YAML file, or a JSON object.")] = "{}",
    store: Store = None,
    budget: Budget = None,
    max_cost: MaxCost = None,
    strict: Strict = False,
    database: Database = None,
    refresh_cache: RefreshCache = False,
    sample: SampleSize = None,
    item: OneItem = None,
) -> None:
    """Start a stored run, and print its output. After a sample, go on from that.

    The exit status is 0 if it completes or has run its sample, 1 if it fails, 3 if it waits for
    answers, and 130 after Ctrl-C.
    """
    from wf_core.cli.running import Flags, Runner

    flags = Flags(handlers, budget, max_cost, strict, database, refresh_cache, sample, item=item)
    raise typer.Exit(Runner(workflow, flags).start(input, store))


@app.command()
def resume(
    workflow: WorkflowName,
    handlers: Handlers = None,
    store: Store = None,
    answers: Annotated[Path | None, typer.Option(help="A file of answers.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also retry skipped and collected items.")
    ] = False,
    max_repeats: Annotated[
        int | None, typer.Option(min=0, help="How many recorded calls a change may pay for again.")
    ] = None,
    budget: Budget = None,
    max_cost: MaxCost = None,
    strict: Strict = False,
    database: Database = None,
    refresh_cache: RefreshCache = False,
    sample: SampleSize = None,
    item: OneItem = None,
) -> None:
    """Go on with a stored run: by default, the workflow's latest."""
    from wf_core.cli.running import Flags, Runner

    flags = Flags(
        handlers, budget, max_cost, strict, database, refresh_cache, sample, max_repeats, item
    )
    raise typer.Exit(Runner(workflow, flags).resume(store, answers, retry_failed=retry_failed))


@app.command()
def inspect(
    store: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    trace: Annotated[bool, typer.Option("--trace", help="Show the trace too.")] = False,
    search: Annotated[str, typer.Option(help="Only failures and entries that hold this.")] = "",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, with the trace.")
    ] = False,
) -> None:
    """Show a stored run's summary, questions and failures."""
    from wf_core.cli.inspecting import print_json, print_text

    if as_json:
        print_json(store, search)
    else:
        print_text(store, search, with_trace=trace)


@app.command()
def compare(
    earlier: Annotated[str, typer.Argument(help="The earlier run's folder or URL.")],
    later: Annotated[str, typer.Argument(help="The later run's folder or URL.")],
    group: Annotated[
        str | None, typer.Option("--list", metavar="GROUP", help="List one group, such as changed.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count the items that are the same, changed, new, gone, newly failed and fixed."""
    from wf_core.cli.comparing import print_comparison

    print_comparison(earlier, later, group, as_json=as_json)


@app.command()
def forget(
    keys: Annotated[list[str], typer.Argument(metavar="KEY...", help="The items' keys.")],
    store: Annotated[str, typer.Option(help="The run's folder or URL.")],
    database: Database = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Remove the items with these keys from a stored run and from the cache, for good."""
    from wf_core.cli import forgetting

    forgetting.forget(keys, store, database, is_agreed=yes)


@app.command()
def cache(
    database: Database = None,
    scope: Annotated[
        str | None, typer.Option(help="Only this workflow's, or this @name's.")
    ] = None,
    handler: Annotated[str | None, typer.Option(help="Only this handler's.")] = None,
    version: Annotated[str | None, typer.Option(help="Only this version, as it is listed.")] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, max=1e6, metavar="DAYS", help="Only older entries.")
    ] = None,
    expired: Annotated[bool, typer.Option("--expired", help="Only expired entries.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the chosen entries.")] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep the old results after an edit has stopped a run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the cache's size and hits by handler, remove entries, or keep them after an edit."""
    from wf_core.database.commands import cache_command
    from wf_core.database.settings import DatabaseSettings
    from wf_core.database.upkeep import Selection

    settings = DatabaseSettings.of("--database", database).for_command()
    selection = Selection(scope, handler, version, older_than, expired)
    print(cache_command(settings, selection, removes=remove, keeps=keep, as_json=as_json))


@app.command()
def graph(workflow: WorkflowName) -> None:
    """Print a workflow as a Mermaid flowchart."""
    from wf_core.cli.mermaid import flowchart
    from wf_core.cli.sources import load

    print(flowchart(load(workflow, None).validated()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of workflow documents, for an editor to complete from."""
    from wf_core.models.json_schema import document_schema

    print(json.dumps(document_schema(), indent=1))


def main() -> None:
    try:
        app()
    except WorkflowExecutionError as error:
        sys.exit(str(error))
