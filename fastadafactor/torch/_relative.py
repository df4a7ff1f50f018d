"""The parameter group of Adafactor's relative steps, whose rate is not for schedulers to set."""

from typing import Any


class RelativeGroup(dict[str, Any]):
    """It tells the schedulers that set a rate from the one that only reports it.

    It stands in for the caller's own dict, which the caller may go on using. So writes go to both.
    """

    lr_is_reported = False
    given: dict[str, Any] | None = None  # not yet, while it is being unpickled

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(given)
        self.given = given.given if isinstance(given, RelativeGroup) else given

    def refresh(self) -> None:
        super().update(self.given or {})

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if self.given is not None:
            self.given[key] = value

    def update(self, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> "RelativeGroup":  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            if key == "initial_lr" and default is None:
                raise ValueError(
                    "a learning-rate scheduler needs a rate, but 'lr' is None (relative steps): pass Adafactor an lr "
                    "such as lr=1e-3, or use transformers.optimization.AdafactorSchedule as the scheduler"
                )
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        (self.given or {}).pop(key, None)
        return super().pop(key, *default)

    def __delitem__(self, key: str) -> None:
        self.lr_is_reported |= key == "initial_lr"  # only AdafactorSchedule does this
        self.pop(key)
