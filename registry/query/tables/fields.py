"""The fields of one column's pickled values, as SQL. `values/fields/outline.py` says how they are stored."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from registry.base.errors import QueryError, suggest
from registry.query.quoting import identifier, sql_names, text
from registry.query.session import Session
from registry.query.tables import sql_types
from registry.query.tables.sql_types import ByTag
from registry.values.fields.members import CLASS, DIGEST
from registry.values.names import (
    CUT,
    FIELDS,
    IDENTITY,
    LABEL,
    MAX_COLUMNS,
    MOST_FIELDS,
    MOST_ITEMS,
    MOST_LEVELS,
    NODE,
    NOTES,
    OBJECT,
    OPAQUE,
    VALUED,
    FieldPath,
    path_word,
    word_path,
)

_CODE = "('function', 'method', 'partial')"  # the classes whose fields tell least
_WAY_OUT = (
    "For an argument, run the same map() call again, which recomputes nothing. For a result, use the whole "
    "column or results(), leave those jobs out with where(), or reset() and run them again."
)


class _Seen(NamedTuple):
    """Values that have one kind of thing at one path."""

    job_id: int  # the first
    position: int | None  # in the list of its tag, if that is the same in every value


class FieldSql(NamedTuple):
    sql: str
    is_mixed: bool = False


class Fields:
    def __init__(
        self, session: Session, name: str, cells: ByTag, rows: str, elsewhere: Callable[[], "Fields | None"]
    ) -> None:
        """`cells` are SQL over `rows`. `elsewhere` gives the same for the whole maps, if these are only some jobs."""
        self._session, self._name, self._cells, self.rows, self._elsewhere = session, name, cells, rows, elsewhere
        self._root: FieldPath = ()
        self._kinds: dict[FieldPath, dict[str, _Seen]] = {}
        self._children: dict[FieldPath, dict[str, None]] = {}
        self._sql: dict[FieldPath, FieldSql] = {}
        if FIELDS in cells:
            for word, job_id, position in self._words():
                dotted, _, kind = word.partition("=")
                path = word_path(dotted)
                self._kinds.setdefault(path, {})[kind] = _Seen(job_id, position)
                if path and path[-1] != DIGEST:
                    self._children.setdefault(path[:-1], {})[path[-1]] = None

    def _words(self) -> list[tuple[str, int, int | None]]:
        outlines = f"SELECT {self._cells[FIELDS]} AS outline, min(job_id) AS job_id FROM ({self.rows}) GROUP BY 1"
        return self._session.probe(f"""
            WITH outlines AS MATERIALIZED (FROM ({outlines}) WHERE outline IS NOT NULL),
            words AS (
                SELECT job_id, unnest(words) AS word, generate_subscripts(words, 1) AS rank
                FROM (SELECT job_id, string_split(trim(outline), ' ') AS words FROM outlines)
            )
            SELECT split_part(word, '#', 1), min(job_id),
                CASE WHEN min(word) = max(word) AND count(*) = (SELECT count(*) FROM outlines)
                THEN TRY_CAST(split_part(min(word), '#', 2) AS INTEGER) END
            FROM words GROUP BY 1 ORDER BY min((job_id, rank))
        """)

    def below(self, path: FieldPath) -> "Fields":
        """The fields of one field, with paths that start there."""
        inner, depth = copy.copy(self), len(path)
        inner._root = (*self._root, *path)
        inner._kinds = {each[depth:]: kinds for each, kinds in self._kinds.items() if each[:depth] == path}
        inner._children = {each[depth:]: keys for each, keys in self._children.items() if each[:depth] == path}
        inner._elsewhere = lambda: (wider := self._elsewhere()) and wider.below(path)
        return inner

    def dotted(self, path: FieldPath) -> str:
        """As one would write it in SQL."""
        return ".".join(key if key.isidentifier() else identifier(key) for key in (self._name, *self._root, *path))

    def find(self, written: FieldPath) -> FieldPath:
        """The path that a query means. As in all of SQL, case is ignored, unless two keys differ only by it."""
        path: FieldPath = ()
        for step, key in enumerate(written):
            self._require_kept(path)
            self._require_keys(path)
            keys = self._children.get(path, {})
            if matches := [key] if key in keys else [other for other in keys if other.lower() == key.lower()]:
                path = (*path, matches[0])
            elif (outer := key.partition("__")[0]) in keys and outer != key:  # scikit-learn's own way to nest
                return self.find((*path, *key.split("__", 1), *written[step + 1 :]))
            elif wider := self._elsewhere():
                return wider.find(written)
            elif not self._kinds:  # there are no values yet
                return written
            else:
                hint = suggest(key, list(keys)[:200]) if keys else "It has no fields."
                if not keys and self.has_old:
                    hint += f" Version 2 kept none of a dict that has a key which is not text. {_WAY_OUT}"
                raise QueryError(f"No value of {self.dotted(path)} has the field {key!r}. {hint}")
        return path

    def has(self, path: FieldPath) -> bool:
        return path in self._kinds

    def is_node(self, path: FieldPath) -> bool:
        kinds = self._kinds.get(path, {}).keys() - {"none"}
        return bool(kinds) and kinds <= {NODE, VALUED}

    def is_valued(self, path: FieldPath) -> bool:
        """Whether all that is there are members of enums that equal their values."""
        return self._kinds.get(path, {}).keys() <= {VALUED, "none"}

    def leaves(self, path: FieldPath) -> Iterator[FieldPath]:
        """The fields below this one that have a plain value in some job, or None in all."""
        self._require_kept(path)
        self._require_keys(path)
        for key in self._children.get(path, ()):
            if not self.is_node(inner := (*path, key)):
                yield inner
            yield from self.leaves(inner)

    def is_present(self, path: FieldPath) -> str:
        """SQL for whether a value has fields here."""
        tests = [f"contains({self._outline}, {text(f' {self._word(path, kind)} ')})" for kind in (NODE, VALUED)]
        return f"({' OR '.join(tests)})"

    def has_value(self, path: FieldPath) -> str:
        """SQL for whether a value has this field, and it is not None."""
        field, none = text(f" {self._word(path, '')}"), text(f" {self._word(path, 'none')} ")
        return f"(contains({self._outline}, {field}) AND NOT contains({self._outline}, {none}))"

    def sql(self, path: FieldPath) -> FieldSql:
        whole_path = (*self._root, *path)  # `below` shares what has been made
        if whole_path not in self._sql:
            self._sql[whole_path] = self._make_sql(path)
        return self._sql[whole_path]

    def by_tag(self, path: FieldPath) -> dict[str, str]:
        """SQL for the values that are leaves here."""
        tags = [tag for tag in self._kinds.get(path, {}) if tag not in (NODE, VALUED, OPAQUE, CUT, "none")]
        return {tag: self._leaf(path, tag) for tag in tags}

    def note(self, path: FieldPath, how: str = "") -> str:
        """SQL for a field's note, or for the rest of it if it begins with `how`. Null where there is none."""
        start = f" {self._word(path, how)}{'#' if how else ''}"
        return f"nullif(split_part(split_part({self._notes}, {text(start)}, 2), ' ', 1), '')"

    def identity(self, path: FieldPath) -> str:
        """SQL for it in hex, where a field is more than its own fields. Else empty, or null if that is not known."""
        self.require_told_apart(path)
        is_known = f"{self.is_present(path)} AND NOT {self.is_old}"
        return f"CASE WHEN {is_known} THEN coalesce({self.note(path, OBJECT)}, '') END"

    def outline(self, path: FieldPath) -> str:
        """SQL for the list of the outline's words for a field and all below it, as if it were a whole value."""
        word = path_word((*self._root, *path))
        own = f"starts_with(job_word, {text(word + '.')}) OR starts_with(job_word, {text(word + '=')})"
        words = f"list_filter(string_split({self._outline}, ' '), lambda job_word: {own})"
        return f"list_transform({words}, lambda job_word: split_part(job_word[{len(word) + 1}:], '#', 1))"

    def digest(self, path: FieldPath) -> str:
        """SQL for a text that differs where anything that was kept of a field does."""
        below = sorted(inner for inner in self._kinds if inner[: len(path)] == path)
        texts = [f"{sql}::VARCHAR" for inner in below for _, sql in sorted(self.by_tag(inner).items())]
        kept = f"list_filter([{', '.join([self.note(path), *texts])}], lambda job_text: job_text IS NOT NULL)"
        return f"md5(({self.outline(path)} || {kept})::VARCHAR)"

    def first_job(self, condition: str) -> int | None:
        job_id: int | None = self._session.probe(f"SELECT min(job_id) FROM ({self.rows}) WHERE {condition}")[0][0]
        return job_id

    def has_labels(self, path: FieldPath) -> bool:
        """Whether some of what SQL shows here only stands for a value."""
        kinds = self._kinds.get(path, {})
        if "str" not in kinds:
            return OPAQUE in kinds
        old = f"{self.is_old} AND regexp_matches({self._leaf(path, 'str')}, ' #[0-9a-f]{{16}}$')"
        return self.first_job(f"{self.note(path, LABEL)} IS NOT NULL OR ({old})") is not None

    @property
    def is_old(self) -> str:
        """SQL for whether version 2 stored a value's fields. It kept no notes."""
        return f"({self._outline} IS NOT NULL AND {self._notes} IS NULL)"

    def require_told_apart(self, path: FieldPath, *, any_class: bool = False) -> None:
        """With no notes, functions of one name can't be told apart, nor objects that have more state than fields."""
        if self.has_old:
            for inner in self._kinds:
                kind = (*inner, CLASS)
                if inner[: len(path)] != path or "str" not in self._kinds.get(kind, {}):
                    continue
                is_enum = self._children[inner].keys() == {"name", "value", CLASS}
                doubt = "IS NOT NULL" if any_class and not is_enum else f"IN {_CODE}"
                leaves = ", ".join(self.sql(leaf).sql for leaf in self.leaves(inner))
                alike = self._session.probe(
                    f"SELECT min(job_id) FILTER ({self.is_old}) FROM ({self.rows}) "
                    f"WHERE {self._leaf(kind, 'str')} {doubt} "
                    f"GROUP BY row({leaves}) HAVING bool_or({self.is_old}) "
                    f"AND count(DISTINCT {self._whole_identity}) > 1 LIMIT 1"
                )
                if alike:
                    raise self._too_old(inner, alike[0][0], "what tells it from others that have the same fields")

    @cached_property
    def has_old(self) -> bool:
        return FIELDS in self._cells and self.first_job(self.is_old) is not None

    @property
    def _outline(self) -> str:
        return self._cells.get(FIELDS, "NULL::VARCHAR")

    @property
    def _notes(self) -> str:
        return self._cells.get(NOTES, "NULL::VARCHAR")

    @property
    def _whole_identity(self) -> str:
        return self._cells.get(IDENTITY, "NULL::BLOB")

    def _word(self, path: FieldPath, kind: str) -> str:
        return f"{path_word((*self._root, *path))}={kind}"

    def _make_sql(self, path: FieldPath) -> FieldSql:
        self._require_kept(path)
        kinds = self._kinds.get(path, {})
        values = self.by_tag(path)
        if "str" in values:
            self._require_new(path, f"regexp_full_match({values['str']}, 'ndarray #[0-9a-f]{{16}}')", "its number")
        if NODE in kinds or VALUED in kinds:
            values[NODE] = self._struct(path)
            if len(values) == 1:
                return FieldSql(values[NODE])
        subject = f"Field {self.dotted(path)}"
        if kind := sql_types.common_type(values):
            first_jobs = {tag: seen.job_id for tag, seen in kinds.items()}
            return FieldSql(sql_types.combined(subject, values, kind, lambda: first_jobs))
        if reason := sql_types.look_alikes(self._session, subject, values, self.rows):
            raise QueryError(reason)
        return FieldSql(sql_types.as_text(values), is_mixed=True)

    def _leaf(self, path: FieldPath, tag: str) -> str:
        after_word = f"split_part({self._outline}, {text(f' {self._word(path, tag)}#')}, 2)"
        position = self._kinds[path][tag].position or f"TRY_CAST(split_part({after_word}, ' ', 1) AS INTEGER)"
        return f"{self._cells[f'{FIELDS}:{tag}']}[{position}]"

    def _struct(self, path: FieldPath) -> str:
        keys = self._children.get(path, {})
        self.require_few(path, len(keys))
        members = [
            f"{identifier(name)} := {self.sql((*path, key)).sql}"
            for name, key in zip(sql_names(keys), keys, strict=True)
        ]
        self.require_told_apart(path)
        digest = f"coalesce({self.note(path, OBJECT)}, md5(list_sort({self.outline(path)})::VARCHAR))"
        if self._look_alike(path, _packed(members), digest):
            members.append(f"{DIGEST} := {digest}")
        return f"CASE WHEN {self.is_present(path)} THEN {_packed(members)} END"

    def _look_alike(self, path: FieldPath, shown: str, digest: str) -> bool:
        """Whether values that differ would show the same, as two closures do, or {"a": None} and {}."""
        values = f"FROM ({self.rows}) WHERE {self.is_present(path)} AND NOT {self.is_old}"
        return bool(
            self._session.probe(
                f"SELECT 1 FROM (SELECT {shown} AS job_shown, {digest} AS job_digest {values}) "
                "GROUP BY job_shown HAVING min(job_digest) <> max(job_digest) LIMIT 1"
            )
        )

    def _require_keys(self, path: FieldPath) -> None:
        """Version 2 kept no field of a dict that has a key which is no text."""
        kinds, lacking = self._kinds.get(path, {}), "the fields of a dict with keys that are not text"
        if OPAQUE in kinds and NODE in kinds:
            self._require_new(path, f"contains({self._outline}, {text(f' {self._word(path, OPAQUE)} ')})", lacking)
        if "str" in kinds:
            is_dict = text(r"""^(\w+\()?\{.*(['"]: |… #)|^\w+\([\d,]+ items\) #""")
            self._require_new(path, f"regexp_matches({self._leaf(path, 'str')}, {is_dict})", lacking)

    def _require_new(self, path: FieldPath, condition: str, lacking: str) -> None:
        if self.has_old and (job_id := self.first_job(f"{self.is_old} AND {condition}")) is not None:
            raise self._too_old(path, job_id, lacking)

    def _too_old(self, path: FieldPath, job_id: int, lacking: str) -> QueryError:
        return QueryError(
            f"SQL can't read {self.dotted(path)}: version 2 stored it for job {job_id}, and did not keep {lacking}. "
            f"{_WAY_OUT}"
        )

    def has_none(self, path: FieldPath) -> QueryError:
        return QueryError(f"{self.dotted(path)}.* gives no column: the values have no fields, or there are none yet.")

    def require_few(self, path: FieldPath, count: int) -> None:
        if count > MAX_COLUMNS:
            raise QueryError(
                f"The values of {self.dotted(path)} have {count:,} distinct fields, and SQL shows at most "
                f"{MAX_COLUMNS:,} at once. Name those that you want, or read the values with results()."
            )

    def _require_kept(self, path: FieldPath) -> None:
        if seen := self._kinds.get(path, {}).get(CUT):
            raise QueryError(
                f"SQL can't read into {self.dotted(path)}, which was not kept as fields in job {seen.job_id}. "
                f"A value keeps {MOST_FIELDS:,} fields, {MOST_LEVELS} levels deep, with {MOST_ITEMS:,} items and "
                "characters in its long lists and texts; a part that contains itself, or fails to list its fields, "
                "keeps none. Leave such jobs out with where(), give what SQL needs a key or argument of its own, "
                "or read the values with results()."
            )


def _packed(members: list[str]) -> str:
    return f"struct_pack({', '.join(members)})" if members else "'{}'"
