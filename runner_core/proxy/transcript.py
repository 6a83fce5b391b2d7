"""What a client has had of one choice.

A resumed request is streamed again from its first token, perhaps cut into other chunks. Only the part of
each text that goes beyond what was sent is passed on.
"""

from collections import Counter
from typing import Any

from runner_core.proxy.errors import Json, RequestError

SAID_ONCE = {"role", "id", "type", "name"}
Path = tuple[str | int, ...]


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _merge(whole[key], value)
        elif key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                calls.extend({} for _ in range(call["index"] + 1 - len(calls)))
                _merge(calls[call["index"]], {name: item for name, item in call.items() if name != "index"})
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = list(value) if isinstance(value, list) else value


class Transcript:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.whole: Json = {}  # all that was sent, as one choice
        self._sent: Counter[Path] = Counter()
        self.restart()

    def restart(self) -> None:
        self._seen: Counter[Path] = Counter()  # in this attempt
        self._seen_tokens = 0

    def add(self, choice: Json) -> Json:
        """The part of a streamed choice that is new."""
        tokens = choice.get("token_ids") or []
        old = self.tokens[self._seen_tokens : self._seen_tokens + len(tokens)]
        if tokens[: len(old)] != old:
            raise RequestError(502, "a server did not resume the request; run it with the pd-decode profile")
        self._seen_tokens += len(tokens)
        self.tokens += tokens[len(old) :]
        new = {**choice, **self._unsent({key: choice[key] for key in ("text", "delta") if key in choice}, ())}
        new["token_ids"] = tokens[len(old) :]
        if logprobs := choice.get("logprobs"):
            new["logprobs"] = {key: rows and rows[len(old) :] for key, rows in logprobs.items()}
        if self.whole:
            new.pop("prompt_token_ids", None)
        _merge(self.whole, new)
        return new

    def _unsent(self, part: Json, path: Path) -> Json:
        new: dict[str, Any] = {}
        for key, value in part.items():
            here = (*path, key)
            if isinstance(value, dict):
                new[key] = self._unsent(value, here)
            elif key == "tool_calls":
                new[key] = [self._unsent(call, (*here, call["index"])) for call in value or ()]
            elif not isinstance(value, str):
                new[key] = value
            elif key not in SAID_ONCE:
                new[key] = value[max(self._sent[here] - self._seen[here], 0) :]
                self._seen[here] += len(value)
                self._sent[here] = max(self._sent[here], self._seen[here])
            elif not self._sent[here]:
                new[key], self._sent[here] = value, 1
        return new
