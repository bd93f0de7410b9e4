"""Full-text search over tool names, descriptions and tags, with an in-memory SQLite FTS5 index and BM25 ranking."""

import re
import sqlite3
import threading
from collections.abc import Iterable

from toolrun_runtimes.base import ToolDefinition

_MAX_QUERY_TERMS = 32
# Scoring costs about a microsecond per matching tool, and the terms with the most matches are the least informative.
_MAX_SCORED_TOOLS = 2500

_WORD_PATTERN = re.compile(r"[^\W_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
# In a small index, document frequency is too noisy for BM25 to give these words a low weight.
_STOP_WORD_PATTERN = re.compile(
    "an?|and|are|as|at|be|by|can|do|does|for|from|how|i|in|is|it|me|my|of|on|or|please|that|the|this|to|what|with|you"
)


class ToolIndex[ToolT: ToolDefinition]:
    """A thread-safe search index over a fixed list of tools."""

    def __init__(self, tools: Iterable[ToolT]) -> None:
        self.tools = list(tools)
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, description, tags, content='', tokenize='porter')"
        )
        with self._database:
            self._database.executemany(
                "INSERT INTO tools(rowid, name, description, tags) VALUES (?, ?, ?, ?)",
                ((row_id, *_build_columns(tool)) for row_id, tool in enumerate(self.tools)),
            )

    def __del__(self) -> None:
        self._database.close()

    def search_tools(self, query: str, limit: int = 10) -> list[ToolT]:
        """Return up to `limit` tools that match a word of `query`, best match first."""
        words = list(dict.fromkeys(_normalize_text(query).lower().split()))
        keywords = [word for word in words if not _STOP_WORD_PATTERN.fullmatch(word)] or words
        terms = [f'"{word}"' for word in keywords]
        with self._lock:
            row_ids = self._rank_rows(terms[:_MAX_QUERY_TERMS], limit)
        return [self.tools[row_id] for row_id in row_ids]

    def _rank_rows(self, terms: list[str], limit: int) -> list[int]:
        match_counts = sorted((count, term) for term in terms if (count := self._count_matches(term)))
        if not match_counts:
            return []
        # Every term contributes to the score, but a row is a candidate only if it matches one of the rarest terms.
        rare_terms: list[str] = []
        candidate_count = 0
        for count, term in match_counts:
            candidate_count += count
            if not rare_terms or candidate_count <= _MAX_SCORED_TOOLS:
                rare_terms.append(term)
        match_expression = " OR ".join(term for _, term in match_counts)
        if len(rare_terms) < len(match_counts):
            match_expression = f"({' OR '.join(rare_terms)}) AND ({match_expression})"
        statement = "SELECT rowid FROM tools(?) ORDER BY bm25(tools, 4, 1, 2), rowid LIMIT ?"
        return [row_id for (row_id,) in self._database.execute(statement, (match_expression, limit))]

    def _count_matches(self, term: str) -> int:
        return int(self._database.execute("SELECT count(*) FROM tools(?)", (term,)).fetchone()[0])


def _build_columns(tool: ToolDefinition) -> Iterable[str]:
    return map(_normalize_text, (tool.name, tool.description, " ".join(tool.tags)))


def _normalize_text(text: str) -> str:
    """Return the alphanumeric words of `text`, so that a query cannot contain FTS5 syntax.

    The parts of each camel-case word are appended: `getURL` becomes `getURL get URL`.
    """
    words = _WORD_PATTERN.findall(text)
    parts = [part for word in words if _CAMEL_CASE_BOUNDARY.search(word) for part in _CAMEL_CASE_BOUNDARY.split(word)]
    return " ".join(words + parts)
