"""The Python handlers of one subscriber's callbacks."""

from __future__ import annotations

from collections.abc import Callable

from cuda_monitor._errors import UsageError
from cuda_monitor._support import warn
from cuda_monitor.cupti import _calls
from cuda_monitor.cupti._enums import CallbackDomain, ResourceCallback, StateCallback, SyncCallback
from cuda_monitor.cupti._values import Callback, Named, member, unsigned_number

Handler = Callable[[Callback], object]

_CALL_KINDS = {domain: kind for kind, domain in _calls.DOMAINS.items()}
_ENUMS = {
    CallbackDomain.RESOURCE: ResourceCallback,
    CallbackDomain.STATE: StateCallback,
    CallbackDomain.SYNCHRONIZE: SyncCallback,
}


def callback_ids(domain: CallbackDomain, callback: Named | None) -> list[int | None]:
    """The ids that `callback` means. None stands for the whole domain."""
    if callback is None:
        return [None]
    if domain in _CALL_KINDS:
        return list(_calls.numbers(_CALL_KINDS[domain], callback))
    if domain in _ENUMS:
        return [member(_ENUMS[domain], callback)]
    return [unsigned_number(callback, 32, f"A callback of the {domain.name} domain")]


class Handlers:
    """Handlers by domain and id. Tuples are replaced whole, so dispatch needs no lock."""

    def __init__(self) -> None:
        self._handlers: dict[tuple[int, int | None], tuple[Handler, ...]] = {}

    def add(self, domain: int, callback: int | None, handler: Handler) -> None:
        self._handlers[domain, callback] = (*self._handlers.get((domain, callback), ()), handler)

    def remove(self, domain: int, callback: int | None, handler: Handler) -> None:
        handlers = list(self._handlers.get((domain, callback), ()))
        if handler not in handlers:
            raise UsageError(f"{handler!r} was not added for this domain and callback.")
        handlers.remove(handler)
        self._handlers[domain, callback] = tuple(handlers)

    def wanted(self, domain: int) -> set[int | None]:
        """The ids in a domain that have a handler."""
        return {key[1] for key, found in self._handlers.items() if key[0] == domain and found}

    def dispatch(self, callback: Callback) -> None:
        """Call the handlers. None can stop another, or raise into CUPTI."""
        for key in ((callback.domain, callback.id), (callback.domain, None)):
            for handler in self._handlers.get(key, ()):
                try:
                    handler(callback)
                except BaseException as error:
                    warn(f"The CUPTI callback handler {handler!r} raised {error!r}.")
