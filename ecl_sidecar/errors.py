"""The one kind of failure that a person is shown."""


class Problem(Exception):
    """Something the user can put right: what is wrong, and what to do about it."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".strip()
