"""Answers a question with a search engine, by Search-R1's protocol (arXiv 2503.09516)."""

import copy
import hashlib
import re
import string
from collections import Counter
from typing import Any

from geopo.environments import retrieval
from geopo.environments.interface import Environment, Info, Step
from geopo.environments.options import check_choice, check_number
from geopo.errors import GeopoError
from geopo.tasks.problems import question

INSTRUCTION = (
    "Work out the answer to the question below. Start by reasoning between <think> and </think>, "
    "and do so again whenever you learn something new. To look something up, write a query between "
    "<search> and </search>; the best passages then come back between <information> and "
    "</information>. You may search more than once. When you know enough, put only the answer "
    "between <answer> and </answer>, as in <answer> Lisbon </answer>. Question: {question}\n"
)
MALFORMED = (
    "\nThat was neither a search nor an answer. A query goes between <search> and </search>, "
    "and the final answer between <answer> and </answer>. I will try once more.\n"
)
ACTION = re.compile(r"<(search|answer)>(.*?)</\1>", re.DOTALL)
FRAME = re.compile(r"<(?=\s*/?\s*information)", re.IGNORECASE)
LABEL = re.compile(r"^Doc \d+\(Title: ", re.MULTILINE)
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Search(Environment):
    """As in Search-R1, a malformed turn uses up a search, and one turn follows the last search."""

    stop = ("</search>", "</answer>")
    inline = True
    columns = ("prompt", "answer")

    def __init__(
        self,
        corpus: str = "",
        url: str = "",
        top_k: int = 3,
        searches: int = 4,
        passages: str = "documents",
        reward: str = "exact_match",
        max_characters: int = 2500,
        instruction: str = INSTRUCTION,
        timeout: float = 15.0,
        retries: int = 2,
    ) -> None:
        check_number("top_k", top_k, int, 1)
        check_number("searches", searches, int, 0)
        check_number("max_characters", max_characters, int, 1)
        check_number("timeout", timeout, float, 0.001)
        check_number("retries", retries, int, 0)
        check_choice("passages", passages, ("documents", "sentences"))
        check_choice("reward", reward, SCORES)
        if "{question}" not in str(instruction):
            raise GeopoError("environment.options.instruction needs {question} where that goes.")
        if bool(corpus) == bool(url):
            raise GeopoError("Search needs one of environment.options.corpus and .url.")
        if url and passages != "documents":
            raise GeopoError("A retrieval server has its own passages, so leave out `passages`.")
        self.retriever = (
            retrieval.connect(str(url), timeout, retries)
            if url
            else retrieval.open_index(str(corpus), passages)
        )
        self.top_k, self.searches, self.reward = top_k, searches, reward
        self.max_characters, self.instruction = max_characters, instruction

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, Info]:
        given, answer = options["prompt"], options["answer"]
        text = given if isinstance(given, str) else "\n\n".join(m["content"] for m in given)
        ready_made = "<search>" in text and "</answer>" in text
        asked = question(given)
        if ready_made:
            asked = options.get("question") or asked.split("Question:", 1)[-1]
        self.question = asked.strip()
        if not ready_made or self.instruction != INSTRUCTION:
            text = self.instruction.replace("{question}", self.question)
        self.thinks = "<think>" in text.replace(self.question, "")
        self.golds = [answer] if isinstance(answer, str) else answer
        self.category = options.get("data_source")
        self.turns = self.searched = 0
        self.seen: frozenset[str] = frozenset()
        self.saw_answer = False
        return text, self._info()

    def step(self, action: str) -> Step:
        self.turns += 1
        match = ACTION.search(action)
        if match and match[1] == "answer":
            info = self._info(answer=match[2].strip())
            return "", info["metrics"][self.reward], True, False, info
        over = self.turns > self.searches
        observation = "" if over else self._search(match[2].strip()) if match else MALFORMED
        return observation, 0.0, over, False, self._info() | {"malformed": not match}

    def copy(self) -> Search:
        return copy.copy(self)  # Nothing that it holds is changed in place.

    def expert(self) -> str:
        if self.searched or self.turns >= self.searches:
            thought, action = "I can answer now.", f"<answer>{self.golds[0]}</answer>"
        else:
            thought, action = "I should look this up.", f"<search>{self.question}</search>"
        return f"<think>{thought}</think>\n{action}" if self.thinks else action

    def _search(self, query: str) -> str:
        found = self.retriever.search(query, self.top_k) if query else []
        lines = [f"Doc {n}(Title: {title}) {text}" for n, (title, text) in enumerate(found, 1)]
        shown = FRAME.sub("&lt;", "\n".join(lines).strip())[: self.max_characters]
        words = f" {normalise(LABEL.sub('', shown))} "
        self.saw_answer |= any(f" {gold} " in words for gold in map(normalise, self.golds) if gold)
        self.seen |= {hashlib.sha256(ascii(one).encode()).hexdigest()[:16] for one in found}
        self.searched += 1
        return f"\n\n<information>{shown}</information>\n\n"

    def _info(self, answer: str | None = None) -> Info:
        scores = {
            name: 0.0 if answer is None else max(score(answer, gold) for gold in self.golds)
            for name, score in SCORES.items()
        }
        info = {
            "key": tuple(sorted(self.seen)),
            "success": scores["exact_match"] == 1,
            "malformed": False,
            "metrics": scores | {"searches": self.searched, "retrieved": float(self.saw_answer)},
        }
        return info | {"category": str(self.category)} if self.category else info


def normalise(text: str) -> str:
    """SQuAD's: lower case, with no punctuation, articles or extra spaces."""
    return " ".join(re.sub(r"\b(an?|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> float:
    return float(normalise(answer) == normalise(gold))


def f1(answer: str, gold: str) -> float:
    """The harmonic mean of the precision and the recall of the answer's words."""
    given, wanted = Counter(normalise(answer).split()), Counter(normalise(gold).split())
    words = given.total() + wanted.total()
    return 2 * (given & wanted).total() / words if words else 1.0


SCORES = {"exact_match": exact_match, "f1": f1}
