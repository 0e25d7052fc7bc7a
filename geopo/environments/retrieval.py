"""Finds a query's passages: by BM25 in this process, or through Search-R1's retrieval server."""

import contextlib
import functools
import re
import sqlite3
import sys
import time
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from geopo import remote
from geopo.cache import built_once
from geopo.errors import GeopoError, first_line
from geopo.tasks import corpora
from geopo.tasks.corpora import Passage

INDEX_VERSION = 1  # Raise it when the words, the passages or the files of an index change.
K1, B = 0.9, 0.4  # Pyserini's, which Search-R1's own BM25 uses.


class Index:
    """Scores are memory-mapped, and words and texts are in SQLite, so processes share them all."""

    def __init__(self, folder: Path) -> None:
        self.bm25 = _bm25s().BM25.load(folder, mmap=True, load_vocab=False)
        address = f"{(folder / 'texts.sqlite').absolute().as_uri()}?immutable=1"
        self.texts = sqlite3.connect(address, uri=True, check_same_thread=False)

    def search(self, query: str, count: int) -> list[Passage]:
        """The best passages that share a word with the query. Of equal ones, the earlier wins."""
        ids = [
            row[0]
            for word in _words(query)
            for row in self.texts.execute("SELECT id FROM words WHERE word = ?", [word])
        ]
        scores = self.bm25.get_scores_from_ids(ids)
        found = np.flatnonzero(scores)
        if len(found) > count:
            found = found[scores[found] >= np.partition(scores[found], -count)[-count]]
        best = found[np.argsort(-scores[found], kind="stable")[:count]]
        return [
            Passage(title.decode(), text.decode())
            for i in best.tolist()
            for title, text in self.texts.execute("SELECT title, text FROM texts WHERE id = ?", [i])
        ]


@functools.cache
def open_index(corpus: str, passages: str) -> Index:
    """The index of a corpus's "documents" or "sentences", which is built the first time."""

    def build(folder: Path) -> None:
        documents = corpora.read_corpus(corpus)
        try:
            _write(corpora.sentences(documents) if passages == "sentences" else documents, folder)
        except sqlite3.OperationalError as error:  # Its way to say that the disk is full.
            raise OSError(error) from error

    name = f"search/{corpora.identity(corpus)}-{passages}-{INDEX_VERSION}"
    return Index(built_once(name, build))


def _write(passages: Iterable[Passage], folder: Path) -> None:
    vocabulary: dict[str, int] = {}
    documents: list[array] = []
    with contextlib.closing(sqlite3.connect(folder / "texts.sqlite")) as texts, texts:
        texts.execute("CREATE TABLE texts (id INTEGER PRIMARY KEY, title, text)")
        texts.execute("CREATE TABLE words (word PRIMARY KEY, id) WITHOUT ROWID")
        for passage in passages:
            if words := _words(" ".join(passage)):
                encoded = [part.encode(errors="replace") for part in passage]
                texts.execute("INSERT INTO texts VALUES (?, ?, ?)", [len(documents), *encoded])
                ids = [vocabulary.setdefault(word, len(vocabulary)) for word in words]
                documents.append(array("i", ids))
        texts.executemany("INSERT INTO words VALUES (?, ?)", sorted(vocabulary.items()))
    if not documents:
        raise GeopoError("The corpus has no passage with a word to search for.")
    bm25 = _bm25s().BM25(k1=K1, b=B, csc_backend="scipy")
    bm25.index(_bm25s().tokenization.Tokenized(documents, vocabulary), show_progress=False)
    bm25.vocab_dict = {}  # It is in SQLite.
    bm25.save(folder)


def _words(text: str) -> list[str]:
    stop_words = _stop_words()
    return [word for word in re.findall(r"\w+", text.lower()) if word not in stop_words]


@functools.cache
def _stop_words() -> frozenset[str]:
    return frozenset(_bm25s().stopwords.STOPWORDS_EN)


def _bm25s() -> Any:
    """On import, bm25s starts JAX if it can, which would take the trainer's accelerator."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("jax", None)
    try:
        import bm25s
    finally:
        if modules["jax"] is None:
            del modules["jax"]
    return bm25s


class RetrievalServer:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        import httpx

        remote.check_url(url)
        self.url = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/retrieve"
        self.retries = retries
        self.client = httpx.Client(timeout=timeout, trust_env=not remote.is_loopback(url))

    def search(self, query: str, count: int) -> list[Passage]:
        import httpx

        body = {"queries": [query], "topk": count, "return_scores": True}
        for attempt in range(1 + self.retries):
            if attempt:
                time.sleep(min(remote.BACKOFF * 2 ** (attempt - 1), remote.MAX_WAIT))
            try:
                response = self.client.post(self.url, json=body)
                if response.is_success:
                    hits = response.json()["result"][0][:count]
                    return [corpora.from_contents(hit["document"]["contents"]) for hit in hits]
            except httpx.HTTPError as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
            except ValueError, LookupError, TypeError, AttributeError:
                cause = "the reply is not in Search-R1's format"
            else:
                cause = f"HTTP {response.status_code}"
                if not remote.is_worth_retrying(response.status_code):
                    break
        raise GeopoError(f"The retrieval server at {self.url} failed: {cause}.")


@functools.cache
def connect(url: str, timeout: float, retries: int) -> RetrievalServer:
    """Tries the server at once: without it, a run would only teach the model not to search."""
    server = RetrievalServer(url, timeout, retries)
    server.search("test", 1)
    return server
