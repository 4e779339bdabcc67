"""All that a platform, such as Airflow, may import from the engine besides its public names.

This is not public: both packages are released together. A name that is not here can be moved or
changed without a look at the provider.

- To declare a task, compile a `Plan`.
- To run it, make a `Session`, and watch that through its `Monitor`.
- To show or answer a run where no workflow is at hand, open its `StoredRun`.
"""

from wf_core.authoring.files import read_answers, read_workflow
from wf_core.comparing.comparison import ITEM_FIELDS, Comparison, Runs, compare
from wf_core.comparing.items import fields_in
from wf_core.comparing.printing import printed
from wf_core.comparing.report import GROUPS, percent, version_in_words
from wf_core.data.files import FAILURES, FileError, open_url, url_opener, without_password
from wf_core.data.writing import as_cell
from wf_core.database.commands import cache_command, keep_results, remove_expired
from wf_core.database.settings import DatabaseSettings
from wf_core.database.upkeep import Selection
from wf_core.errors import (
    DamagedError,
    DatabaseError,
    FencedError,
    InvalidWorkflowError,
    RuleError,
    StoreError,
    suggest,
)
from wf_core.forgetting.carrying_out import (
    checked_keys,
    described,
    forget_in,
    needs_writing,
    remove_entries,
)
from wf_core.forgetting.consent import agrees
from wf_core.forgetting.frames import Owner
from wf_core.forgetting.plan import ForgetPlan
from wf_core.handlers.discovery import handlers_in, is_near_miss
from wf_core.handlers.marks import Reducers, Registry
from wf_core.jobs.outside import Findings, cancel_all, poll_all
from wf_core.journal.kept import name_of_file
from wf_core.journal.keys import escape, is_cut, name_of_frame
from wf_core.journal.ledger import Ledger, Use, day_of
from wf_core.journal.progress import CacheEdit, FailedItem, HandlerSpending, Outline, Progress
from wf_core.journal.progress import Job as SubmittedJob
from wf_core.journal.records import RETRY_FAILED, ROOT, Answered, Forgot, Restarted, retry_of
from wf_core.journal.trace import LIST_CHANGED, Row, moment
from wf_core.machine.limits import HandlerLimit, Sample, Shard, require_amount, require_count
from wf_core.machine.plan import Plan
from wf_core.machine.stops import StopReason
from wf_core.monitor import Monitor
from wf_core.questions.answers import (
    GivenAnswers,
    already_answered,
    changed_fields,
    check_answer,
    fault_of,
    over_draft,
    record_of,
    says_the_same,
)
from wf_core.questions.forms import Fault, Field, fault_in_refusal, faults_in, fields_of
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.context import scope_of_jobs
from wf_core.runtime.event_loop import run_on_own_loop
from wf_core.runtime.plans import checked_input, compile_plan, digest_of_job, shown_input
from wf_core.runtime.resources import Resources
from wf_core.runtime.session import Session, SessionOptions
from wf_core.storage.background import PUBLISH_SECONDS, SaveOptions
from wf_core.storage.browsing import (
    ENTRY_FIELDS,
    Filter,
    Page,
    Trace,
    entry_of,
    entry_of_job,
    failures_in,
)
from wf_core.storage.format import HEAD_SLOTS, VERSION, Head, damaged, parse, unpack_head
from wf_core.storage.privacy import Privacy
from wf_core.storage.question_pages import Group, OpenQuestions, QuestionSelection, StoredQuestion
from wf_core.storage.reader import RunStores, StoredRun
from wf_core.storage.stores import REWRITE_SECONDS, FileSystemStore, FolderStore, RetryingStore
from wf_core.storage.summary import Bucket, Summary, Timeline
from wf_core.storage.wording import (
    amount,
    as_table,
    clock,
    describe_calls,
    describe_forecast,
    describe_job,
    describe_outage,
    describe_unpriced,
    duration,
    printable,
    saving,
)
from wf_core.values import (
    MISSING,
    Json,
    decode,
    encode,
    encode_lines,
    encode_sorted,
    look_up,
    schemas,
    shorten,
    unpack,
)
from wf_core.values.files import MARK as FILE_MARK
from wf_core.values.files import shown_files
from wf_core.values.hidden import hidden_by_schema, without
from wf_core.values.paths import Parts, format_path

__all__ = [
    "ENTRY_FIELDS",
    "FAILURES",
    "FILE_MARK",
    "GROUPS",
    "HEAD_SLOTS",
    "ITEM_FIELDS",
    "LIST_CHANGED",
    "MISSING",
    "PUBLISH_SECONDS",
    "RETRY_FAILED",
    "REWRITE_SECONDS",
    "ROOT",
    "VERSION",
    "Answered",
    "AsyncDriver",
    "Bucket",
    "CacheEdit",
    "Comparison",
    "DamagedError",
    "DatabaseError",
    "DatabaseSettings",
    "FailedItem",
    "Fault",
    "FencedError",
    "Field",
    "FileError",
    "FileSystemStore",
    "Filter",
    "Findings",
    "FolderStore",
    "ForgetPlan",
    "Forgot",
    "GivenAnswers",
    "Group",
    "HandlerLimit",
    "HandlerSpending",
    "Head",
    "InvalidWorkflowError",
    "Json",
    "Ledger",
    "Monitor",
    "OpenQuestions",
    "Outline",
    "Owner",
    "Page",
    "Parts",
    "Plan",
    "Privacy",
    "Progress",
    "QuestionSelection",
    "Reducers",
    "Registry",
    "Resources",
    "Restarted",
    "RetryingStore",
    "Row",
    "RuleError",
    "RunStores",
    "Runs",
    "Sample",
    "SaveOptions",
    "Selection",
    "Session",
    "SessionOptions",
    "Shard",
    "StopReason",
    "StoreError",
    "StoredQuestion",
    "StoredRun",
    "SubmittedJob",
    "Summary",
    "Timeline",
    "Trace",
    "Use",
    "agrees",
    "already_answered",
    "amount",
    "as_cell",
    "as_table",
    "cache_command",
    "cancel_all",
    "changed_fields",
    "check_answer",
    "checked_input",
    "checked_keys",
    "clock",
    "compare",
    "compile_plan",
    "damaged",
    "day_of",
    "decode",
    "describe_calls",
    "describe_forecast",
    "describe_job",
    "describe_outage",
    "describe_unpriced",
    "described",
    "digest_of_job",
    "duration",
    "encode",
    "encode_lines",
    "encode_sorted",
    "entry_of",
    "entry_of_job",
    "escape",
    "failures_in",
    "fault_in_refusal",
    "fault_of",
    "faults_in",
    "fields_in",
    "fields_of",
    "forget_in",
    "format_path",
    "handlers_in",
    "hidden_by_schema",
    "is_cut",
    "is_near_miss",
    "keep_results",
    "look_up",
    "moment",
    "name_of_file",
    "name_of_frame",
    "needs_writing",
    "open_url",
    "over_draft",
    "parse",
    "percent",
    "poll_all",
    "printable",
    "printed",
    "read_answers",
    "read_workflow",
    "record_of",
    "remove_entries",
    "remove_expired",
    "require_amount",
    "require_count",
    "retry_of",
    "run_on_own_loop",
    "saving",
    "says_the_same",
    "schemas",
    "scope_of_jobs",
    "shorten",
    "shown_files",
    "shown_input",
    "suggest",
    "unpack",
    "unpack_head",
    "url_opener",
    "version_in_words",
    "without",
    "without_password",
]
