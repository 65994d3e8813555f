"""The exceptions and the warning category that the package raises."""

from __future__ import annotations


class Error(Exception):
    """Base of every exception that cuda_monitor raises."""


class UnavailableError(Error):
    """Something that is needed is missing or busy: a driver, CUPTI or an optional package."""


class CuptiBusyError(UnavailableError):
    """Another tool is using CUPTI. `tool` names it."""

    def __init__(self, tool: str) -> None:
        super().__init__(tool)
        self.tool = tool

    def __str__(self) -> str:
        return (
            f"{self.tool} is using CUPTI in this process, and the two cannot record at once."
            " Start the monitor after it has stopped, or run without it."
        )


class CuptiError(Error):
    """A CUPTI call failed. `function` names it, `result` is the result's name, `code` its value."""

    def __init__(self, function: str, result: str, code: int, detail: str = "") -> None:
        super().__init__(function, result, code, detail)
        self.function = function
        self.result = result
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        text = f"{self.function} failed with {self.result}"
        return f"{text}: {self.detail}" if self.detail else text


class TraceFormatError(Error):
    """A file is not a trace, is damaged, or is too new."""


class UsageError(Error, ValueError):
    """An argument, or the order of calls, is wrong."""


class UnknownNameError(UsageError, KeyError):
    """There is no kind, field or preset of that name."""

    __str__ = UsageError.__str__


class MonitorWarning(RuntimeWarning):
    """Records were lost, or a background step failed. The monitored program goes on."""
