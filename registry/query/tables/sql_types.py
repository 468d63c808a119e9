"""One SQL type for the values of a column or field, which are stored apart by tag."""

from collections.abc import Callable, Iterable, Mapping

from registry.query.quoting import coalesce, text
from registry.query.session import Session
from registry.values.names import NODE

ByTag = Mapping[str, str]  # for each tag, SQL for the values that have it, and null elsewhere
FirstJobs = Callable[[], Mapping[str, int]]  # for each tag, a job that has it; this may cost a query

_TYPES = {
    "bool": "BOOLEAN",
    "int": "BIGINT",
    "bigint": "HUGEINT",
    "uint64": "HUGEINT",
    "float": "DOUBLE",
    "float32": "DOUBLE",
    "float64": "DOUBLE",
    "str": "VARCHAR",
    "bytes": "BLOB",
    "pickle": "BLOB",
    "date": "DATE",
    "time": "TIME",
    "datetime": "TIMESTAMP",
    "instant": "TIMESTAMPTZ",
    "timedelta": "INTERVAL",
    "decimal": "DECIMAL(38, 18)",
    **{f"{sign}int{bits}": "BIGINT" for sign in ("", "u") for bits in (8, 16, 32, 64) if (sign, bits) != ("u", 64)},
}
_WIDENING = ("BIGINT", "HUGEINT", "DOUBLE")
NUMBERS = (*_WIDENING, _TYPES["decimal"])
_WORDS = {
    "str": "text",
    "bigint": "int",
    "instant": "datetime with a zone",
    "pickle": "a pickled object",
    NODE: "a value with fields",
}


def common_type(tags: Iterable[str]) -> str | None:
    """The SQL type of the values, or of their items if they are lists. None if they are of mixed types."""
    tags = set(tags)
    items = {_item(tag) for tag in tags} - {"none"}
    if NODE in tags or len({":" in tag for tag in tags}) > 1 or {"bytes", "pickle"} <= items:
        return None
    kinds = {_TYPES[item] for item in items} or {"BIGINT"}
    if len(kinds) == 1:
        return kinds.pop()
    return max(kinds, key=_WIDENING.index) if kinds <= set(_WIDENING) else None


def combined(subject: str, values: ByTag, kind: str, first_jobs: FirstJobs) -> str:
    """The values as their `common_type`. `subject` begins a sentence about them."""
    if not values:
        return "CAST(NULL AS BIGINT)"
    inexact = ""
    if kind == "DOUBLE" and any(_TYPES.get(_item(tag), kind) != kind for tag in values):
        job_id = min(job_id for tag, job_id in first_jobs().items() if _TYPES.get(_item(tag)) == kind)
        inexact = (
            f"batchreg: {subject} mixes floats (job {job_id}) with an int that no float holds exactly. "
            "Use results(), or where() to select one kind. The int is in job "
        )
    return coalesce(_converted(value, tag, kind, inexact) for tag, value in values.items())


def own_type(tag: str, value: str) -> str:
    return value if tag == NODE else _converted(value, tag, _TYPES.get(_item(tag), "BIGINT"), "")


def of_types(values: ByTag, kinds: Iterable[str]) -> list[str]:
    """SQL for those that have one of these SQL types."""
    return [own_type(tag, value) for tag, value in values.items() if _TYPES.get(tag, "") in kinds]


def as_text(values: ByTag) -> str:
    return coalesce(f"CAST({own_type(tag, value)} AS VARCHAR)" for tag, value in values.items())


def look_alikes(session: Session, subject: str, values: ByTag, rows: str) -> str:
    """Why these values can't read as text, or "" if they can."""
    # A list, a tuple and an array of the same items are equal in SQL anyway.
    cases = " ".join(f"WHEN {value} IS NOT NULL THEN {text(_word(tag))}" for tag, value in values.items())
    found = session.probe(
        f"SELECT job_text, min(job_kind), arg_min(job_id, job_kind), max(job_kind), arg_max(job_id, job_kind) "
        f"FROM (SELECT job_id, {as_text(values)} AS job_text, CASE {cases} END AS job_kind FROM ({rows})) "
        "GROUP BY 1 HAVING min(job_kind) <> max(job_kind) ORDER BY 1 LIMIT 1"
    )
    if not found:
        return ""
    shown, kind, job_id, other_kind, other_job_id = found[0]
    return (
        f"{subject} has mixed types, so it reads as text, but {kind} (job {job_id}) and {other_kind} "
        f"(job {other_job_id}) would both look like {shown!r:.60}. Select one kind first, with where() on job_id."
    )


def kinds_with_examples(first_jobs: Mapping[str, int]) -> str:
    examples: dict[str, int] = {}
    for tag in sorted(first_jobs, key=first_jobs.__getitem__):
        examples.setdefault(_word(tag), first_jobs[tag])
    return ", ".join(f"{word} (job {job_id})" for word, job_id in examples.items())


def _item(tag: str) -> str:
    return tag.rpartition(":")[2]


def _word(tag: str) -> str:
    word = _WORDS.get(_item(tag), _item(tag))
    return f"a list of {word}" if ":" in tag else word


def _converted(value: str, tag: str, kind: str, inexact: str) -> str:
    container, _, item = tag.rpartition(":")

    def convert(value: str) -> str:
        if item == "none":
            return f"CAST(NULL AS {kind})"
        if item == "timedelta":
            return f"to_microseconds({value})"
        own = f"CAST({value} AS {_TYPES[item]})"
        if kind == "DOUBLE" and _TYPES[item] != kind:
            changed = f"CAST(CAST({own} AS DOUBLE) AS HUGEINT) <> {own}"
            return f"CASE WHEN {changed} THEN error({text(inexact)} || job_id || '.') ELSE CAST({own} AS DOUBLE) END"
        return f"CAST({own} AS {kind})"

    if not container:
        return convert(value)
    if _TYPES.get(item) == kind and item != "timedelta":
        return f"CAST({value} AS {kind}[])"
    return f"list_transform({value}, lambda job_item: {convert('job_item')})"
