"""A client for OpenAI-compatible servers: chat and embeddings, with bounded retries."""

import json
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from geopo.errors import GeopoError

Conversation = list[dict[str, Any]]
Chat = Callable[[list[Conversation]], list[str | None]]

BACKOFF = 0.5  # Seconds before the first retry; it doubles each time.
MAX_WAIT = 30.0
MAX_REPLY = 2**26  # Bytes.


def check_url(url: str) -> None:
    """Refuses what would put a secret into a saved config, and does not repeat it."""
    if re.search(r"[@?#]", url):
        raise GeopoError(
            "A server's URL may hold no credentials or query. Put the key in the environment."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable():
        raise GeopoError("A server's URL must look like http://HOST:PORT/v1.")


def check_key_name(api_key_env: str) -> None:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", api_key_env):
        raise GeopoError("api_key_env takes the NAME of an environment variable, not the key.")


def is_loopback(url: str) -> bool:
    """Such a server is reached directly, whatever proxy the environment names."""
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def is_worth_retrying(status: int) -> bool:
    return status >= 500 or status in (408, 429)


@dataclass
class Server:
    url: str
    model: str
    timeout: float = 60.0
    retries: int = 2
    concurrency: int = 8
    api_key_env: str = "GEOPO_API_KEY"
    last_failure: str = field(default="", init=False)

    def __post_init__(self) -> None:
        check_url(self.url)
        check_key_name(self.api_key_env)
        if not re.fullmatch(r"[!-~]*", self._key()):
            raise GeopoError(f"${self.api_key_env} holds characters that no API key has.")

    def _key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip()

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key(), "[key]") if self._key() else text

    def _post_all(self, path: str, bodies: list[dict], read: Callable[[Any], Any]) -> list[Any]:
        """`read` of each reply, or None. Gives up on the batch once the server looks dead."""
        import httpx

        url = f"{self.url.rstrip('/')}/{path}"
        patience = max(self.concurrency, 4) * (1 + self.retries)
        failures_in_a_row = 0

        def post(body: dict) -> Any:
            nonlocal failures_in_a_row
            wait = 0.0
            for attempt in range(1 + self.retries):
                if failures_in_a_row >= patience:
                    break
                time.sleep(min(wait, MAX_WAIT))
                wait = BACKOFF * 2**attempt
                try:
                    response, content = self._send(client, url, body)
                    if response.is_success:
                        value = read(json.loads(content))
                        failures_in_a_row = 0
                        return value
                except (httpx.HTTPError, TimeoutError) as error:
                    self._note(url, f"{type(error).__name__}: {error}")
                except ValueError, LookupError, TypeError:
                    self._note(url, "the reply is not in OpenAI's format")
                else:
                    status = response.status_code
                    # A refusal may quote part of the key.
                    detail = f"check ${self.api_key_env}" if status in (401, 403) else content
                    self._note(url, f"HTTP {status}: {detail}")
                    if not is_worth_retrying(status):
                        break
                    if (asked := response.headers.get("retry-after", "")).isdecimal():
                        wait = float(asked)
                failures_in_a_row += 1
            return None

        headers = {"content-type": "application/json"}
        if self._key():
            headers["authorization"] = f"Bearer {self._key()}"
        limits = httpx.Limits(max_connections=self.concurrency)
        with (
            httpx.Client(
                headers=headers, timeout=self.timeout, limits=limits, trust_env=not is_loopback(url)
            ) as client,
            ThreadPoolExecutor(self.concurrency) as threads,
        ):
            return list(threads.map(post, bodies))

    def _send(self, client: Any, url: str, body: dict) -> tuple[Any, str]:
        # httpx's timeout is for each read, so it would wait for ever on a reply that trickles.
        deadline = time.monotonic() + self.timeout
        content = bytearray()
        request = json.dumps({"model": self.model, **body})
        with client.stream("POST", url, content=request) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if time.monotonic() > deadline or len(content) > MAX_REPLY:
                    raise TimeoutError("the reply did not end")
        return response, content.decode(errors="replace")

    def _note(self, url: str, cause: str) -> None:
        self.last_failure = f"{url}: {' '.join(self._hide_key(cause)[:200].split())}"


@dataclass
class RemoteChat(Server):
    max_tokens: int = 256

    def __call__(self, conversations: list[Conversation]) -> list[str | None]:
        options = {"max_tokens": self.max_tokens, "temperature": 0, "stream": False}
        bodies = [{"messages": messages, **options} for messages in conversations]
        return self._post_all("chat/completions", bodies, self._read)

    def _read(self, reply: Any) -> str:
        content = reply["choices"][0]["message"]["content"] or ""
        if not isinstance(content, str):
            raise TypeError(type(content))
        return self._hide_key(content)


@dataclass
class RemoteEmbedder(Server):
    batch_size: int = 64
    _width: int = field(default=0, init=False)

    def __call__(self, texts: list[str]) -> np.ndarray:
        starts = range(0, len(texts), self.batch_size)
        batches = [texts[start : start + self.batch_size] for start in starts]
        replies = self._post_all("embeddings", [{"input": batch} for batch in batches], self._read)
        self._width = self._width or next((r.shape[1] for r in replies if r is not None), 0)
        embeddings = np.full((len(texts), self._width or 1), np.nan, np.float32)
        for start, batch, rows in zip(starts, batches, replies, strict=True):
            if rows is not None and rows.shape == (len(batch), self._width):
                embeddings[start : start + len(batch)] = rows
            elif rows is not None:
                self._note(self.url, f"embeddings of shape {rows.shape} for {len(batch)} texts")
        return embeddings

    def _read(self, reply: Any) -> np.ndarray:
        items = sorted(reply["data"], key=lambda item: item["index"])
        rows = np.array([item["embedding"] for item in items], np.float32)
        if rows.ndim != 2:
            raise ValueError(rows.shape)
        return rows


def remote_chat(url: str, model: str, **options: Any) -> RemoteChat:
    """A greedy `Chat`. A request that fails gives None, and its cause is `.last_failure`."""
    return RemoteChat(url, model, **options)


def remote_embedder(url: str, model: str, **options: Any) -> RemoteEmbedder:
    """Texts to [texts, width]. A failed batch has NaN rows, of width 1 until one has succeeded."""
    return RemoteEmbedder(url, model, **options)
