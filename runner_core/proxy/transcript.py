"""Tracks what a client has received of one choice.

A resumed request is streamed again from its first token, perhaps in different chunks. Only the part of each text that
goes beyond what was already sent is passed on.
"""

from collections import Counter
from typing import Any

from runner_core.proxy.errors import Json, RequestError

# These strings come whole in one chunk. All other strings arrive in pieces, which are concatenated.
SENT_ONCE = {"role", "id", "type", "name"}
Path = tuple[str | int, ...]  # the keys that lead to a string in a chunk


def _merge(total: Json, part: Json) -> None:
    """Adds a streamed chunk to `total` as a client would. Strings and lists are appended; tool calls join by index."""
    for key, value in part.items():
        if isinstance(value, dict):
            total[key] = total.get(key) or {}
            _merge(total[key], value)
        elif key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in value:
                calls.extend({} for _ in range(call["index"] + 1 - len(calls)))
                _merge(calls[call["index"]], {name: item for name, item in call.items() if name != "index"})
        elif isinstance(value, str | list) and total.get(key):
            total[key] += value
        elif value is not None or key not in total:
            total[key] = list(value) if isinstance(value, list) else value


class Transcript:
    """The tokens and text sent so far for one choice, across all attempts."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.merged: Json = {}  # everything that was sent, merged into one choice
        self._sent: Counter[Path] = Counter()  # characters of each string that the client has
        self.restart()

    def restart(self) -> None:
        """Begins a new attempt, whose stream starts again from the first token."""
        self._received: Counter[Path] = Counter()  # characters of each string in this attempt
        self._received_tokens = 0

    def add(self, choice: Json) -> Json:
        """Records a streamed choice, and returns the part of it that the client has not had yet."""
        tokens = choice.get("token_ids") or []
        repeated = self.tokens[self._received_tokens : self._received_tokens + len(tokens)]
        if tokens[: len(repeated)] != repeated:
            raise RequestError(502, "a server did not resume the request; run it with the pd-decode profile")
        self._received_tokens += len(tokens)
        self.tokens += tokens[len(repeated) :]
        texts: Json = {key: choice[key] for key in ("text", "delta") if key in choice}
        new = {**choice, **self._unsent(texts, ())}
        new["token_ids"] = tokens[len(repeated) :]
        if logprobs := choice.get("logprobs"):
            new["logprobs"] = {key: rows and rows[len(repeated) :] for key, rows in logprobs.items()}
        if self.merged:
            new.pop("prompt_token_ids", None)
        _merge(self.merged, new)
        return new

    def _unsent(self, part: Json, path: Path) -> Json:
        """Returns `part` with the characters that were already sent cut from each of its strings."""
        new: dict[str, Any] = {}
        for key, value in part.items():
            here = (*path, key)
            if isinstance(value, dict):
                new[key] = self._unsent(value, here)
            elif key == "tool_calls":
                new[key] = [self._unsent(call, (*here, call["index"])) for call in value or ()]
            elif not isinstance(value, str):
                new[key] = value
            elif key not in SENT_ONCE:
                new[key] = value[max(self._sent[here] - self._received[here], 0) :]
                self._received[here] += len(value)
                self._sent[here] = max(self._sent[here], self._received[here])
            elif not self._sent[here]:
                new[key], self._sent[here] = value, 1
        return new
