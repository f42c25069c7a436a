"""Taking a server's own credentials out of whatever it says (MG1-009)."""

from typing import Any

from ecl_sidecar.credentials import searchable_forms
from ecl_sidecar.ecl.canonical import Json, verbatim


class Masker:
    def __init__(self, secrets: dict[str, str]) -> None:
        masks = {
            spelling: f"[secret {name}]"
            for name, secret in secrets.items()
            for spelling in searchable_forms(name, secret)
        }
        self._masks = sorted(masks.items(), key=lambda pair: -len(pair[0]))
        self._as_json = [verbatim(spelling)[1:-1] for spelling in masks]
        self.longest = max(map(len, masks), default=0)

    def text(self, text: str) -> str:
        for spelling, mask in self._masks:
            text = text.replace(spelling, mask)
        return text

    def message(self, message: Json) -> Json:
        if not self._masks:
            return message
        written = verbatim(message)
        if not any(spelling in written for spelling in self._as_json):
            return message
        bodies = message.keys() & {"result", "error", "params"}
        return message | {name: self._value(message[name]) for name in bodies}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(name): self._value(item) for name, item in value.items()}
        digits = verbatim(value).decode()
        return value if self.text(digits) == digits else self.text(digits)
