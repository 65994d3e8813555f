"""`Subscriber`: one client of CUPTI's v2 activity API and of its callbacks."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from cuda_monitor._native cimport abi

import atexit
import itertools
import os
from array import array

from cuda_monitor._errors import UsageError
from cuda_monitor._native.buffers.queue import BufferQueue
from cuda_monitor._native.workarounds import own_calls
from cuda_monitor.cupti import _calls
from cuda_monitor.cupti._enums import (
    ActivityAttr,
    ActivityKind,
    CallbackDomain,
    CallbackSite,
    ExternalCorrelationKind,
)
from cuda_monitor.cupti._handlers import Handlers, callback_ids
from cuda_monitor.cupti._records import ATTRIBUTE_SIZES
from cuda_monitor.cupti._values import (
    Buffer,
    Callback,
    address,
    check,
    field_ids,
    member,
    parse_layout,
    unsigned_number,
)
from cuda_monitor.cupti.library import load

# CUPTI is given a key into this rather than a pointer, so that a late callback finds nothing.
cdef dict subscribers = {}
cdef object keys = itertools.count(1)
cdef bint used_directly = False
cdef set monitors_keys = set()


def has_monitors():
    """Whether a monitor holds a subscription."""
    return bool(monitors_keys)


def has_other_users():
    """Whether anything but a monitor has subscribed through this binding."""
    return used_directly


cdef str text(const char* pointer):
    return pointer.decode("utf-8", "backslashreplace") if pointer else None


cdef void dispatch(
    void* key, abi.CUpti_CallbackDomain domain, uint32_t callback, const void* details
) noexcept with gil:
    cdef const abi.CUpti_CallbackData* call = <const abi.CUpti_CallbackData*>details
    cdef Subscriber subscriber = subscribers.get(<size_t>key)
    if subscriber is None:
        return
    event = Callback(CallbackDomain(domain), callback)
    if event.domain in _calls.DOMAINS.values():
        function = text(call.functionName)
        # For any call but a kernel launch, the symbol is not a valid pointer.
        is_launch = "Launch" in function and "Kernel" in function
        event = event._replace(
            site=CallbackSite(call.callbackSite),
            function=function,
            symbol=text(call.symbolName) if is_launch else None,
            correlation_id=call.correlationId,
        )
    subscriber.handlers.dispatch(event)


cdef abi.CUptiResult subscribe(
    abi.CUpti_SubscriberHandle* handle, size_t function, size_t userdata, const char* name,
    bint shared, char* rival
) noexcept nogil:
    cdef abi.CUpti_CallbackFunc callback = <abi.CUpti_CallbackFunc>function
    cdef abi.CUpti_SubscriberParams params
    memset(&params, 0, sizeof(params))
    params.structSize = sizeof(params)
    params.subscriberName = name
    params.oldSubscriberName = rival
    params.oldSubscriberSize = abi.CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN
    params.allowMultipleSubscribers = shared
    result = abi.cuptiSubscribe_v2(handle, callback, <void*>userdata, &params)
    if result == abi.CUPTI_ERROR_INVALID_PARAMETER and not shared:
        # CUPTI 13.0 insists on the size that the struct had before sharing came.
        params.structSize = <char*>&params.allowMultipleSubscribers - <char*>&params
        result = abi.cuptiSubscribe_v2(handle, callback, <void*>userdata, &params)
    return result


def forget_all():
    """After `finalize`, no handle means anything."""
    while subscribers:
        subscribers.popitem()[1]._forget()


@atexit.register
def _close_with_handlers():
    """A callback must not ask for the GIL while the interpreter shuts down."""
    cdef Subscriber subscriber
    for subscriber in list(subscribers.values()):
        if subscriber.pid == os.getpid():
            subscriber.unsubscribe()


cdef class Subscriber:
    """A subscription. Sole by default; `shared` ones can stand side by side.

    It lasts until `unsubscribe`, or the end of a `with` block.
    """

    cdef abi.CUpti_SubscriberHandle handle
    cdef size_t key
    cdef int pid
    cdef object handlers
    cdef object queue
    cdef list keep_alive
    cdef set kinds

    def __init__(
        self, str name="cuda_monitor", *, bint shared=False, _callback=None, bint _classic=False,
        size_t _inherited=0
    ):
        cdef char rival[abi.CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN + 1]
        cdef bytes encoded = name.encode()[:abi.CUPTI_SUBSCRIBER_NAME_MAX_LEN - 1]
        cdef const char* own_name = encoded
        cdef abi.CUptiResult result = abi.CUPTI_ERROR_NOT_SUPPORTED
        cdef abi.CUpti_SubscriberHandle handle = NULL
        cdef size_t function, userdata
        load()
        self.key = next(keys)
        self.pid = os.getpid()
        self.handlers = None if _callback else Handlers()
        self.keep_alive = []
        self.kinds = set()
        function, userdata = _callback or (<size_t>dispatch, self.key)
        memset(rival, 0, sizeof(rival))
        with nogil:
            if _inherited:
                handle, result = <abi.CUpti_SubscriberHandle>_inherited, abi.CUPTI_SUCCESS
            elif not _classic:
                result = subscribe(&handle, function, userdata, own_name, shared, rival)
            if result == abi.CUPTI_ERROR_NOT_SUPPORTED and not shared:
                _classic = True
                result = abi.cuptiSubscribe(
                    &handle, <abi.CUpti_CallbackFunc>function, <void*>userdata
                )
            # Only a sole v2 attempt is told the holder's name.
            if result == abi.CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED and not rival[0]:
                if not subscribe(&handle, function, userdata, own_name, False, rival):
                    abi.cuptiUnsubscribe(handle)
        detail = ""
        if result == abi.CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
            holder = text(rival).removeprefix("CUPTI for ").replace("<not provided>", "")
            detail = f"{holder or 'another tool'} holds CUPTI"
        check("cuptiSubscribe" if _classic else "cuptiSubscribe_v2", result, detail)
        self.handle = handle
        if _callback is None:
            global used_directly
            used_directly = True
            subscribers[self.key] = self
        else:
            monitors_keys.add(self.key)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.unsubscribe()

    def __repr__(self):
        return f"<Subscriber, {'subscribed' if self.handle else 'unsubscribed'}>"

    cdef abi.CUpti_SubscriberHandle live(self) except NULL:
        if self.handle == NULL:
            raise UsageError("This subscriber has unsubscribed. Make a new one.")
        return self.handle

    def unsubscribe(self):
        """Disable what is enabled and end the subscription. Does nothing the second time."""
        cdef abi.CUpti_SubscriberHandle handle = self.handle
        cdef abi.CUpti_ActivityKind kind
        if handle == NULL:
            return
        self._forget()
        subscribers.pop(self.key, None)
        cdef abi.CUptiResult result = abi.CUPTI_SUCCESS
        with own_calls.suspended():
            for kind in self.kinds:
                with nogil:
                    abi.cuptiActivityDisable_v2(handle, kind, NULL)
            with nogil:
                result = abi.cuptiUnsubscribe(handle)
        if self.queue is not None:
            self.queue.close()
        check("cuptiUnsubscribe", result)

    def _handle(self):
        return <size_t>self.live()

    def _forget(self):
        """After `finalize`, the handle means nothing."""
        self.handle = NULL
        monitors_keys.discard(self.key)

    def get_attribute(self, attribute):
        """The value of an `ActivityAttr`."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUpti_ActivityAttribute which = member(ActivityAttr, attribute)
        cdef uint64_t value = 0
        cdef size_t size = ATTRIBUTE_SIZES.get(which, sizeof(value))
        with nogil:
            result = abi.cuptiActivityGetAttribute_v2(handle, which, &size, &value)
        check("cuptiActivityGetAttribute_v2", result, ActivityAttr(which).name)
        return value

    def set_attribute(self, attribute, value):
        """Set an `ActivityAttr`."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUpti_ActivityAttribute which = member(ActivityAttr, attribute)
        cdef size_t size = ATTRIBUTE_SIZES.get(which, sizeof(uint64_t))
        cdef uint64_t number = unsigned_number(value, 8 * size, ActivityAttr(which).name)
        with nogil:
            result = abi.cuptiActivitySetAttribute_v2(handle, which, &size, &number)
        check("cuptiActivitySetAttribute_v2", result, ActivityAttr(which).name)

    def set_user_defined_records(self, bint enabled=True):
        """Have records hold only the selected fields. Call before enabling any kind."""
        self.set_attribute(ActivityAttr.USER_DEFINED_RECORDS, enabled)

    def set_latency_timestamps(self, bint enabled=True):
        """Fill in kernels' QUEUED and SUBMITTED fields."""
        self.set_attribute(ActivityAttr.ENABLE_KERNEL_LATENCY_TIMESTAMPS, enabled)

    def set_event_device_timestamps(self, bint enabled=True):
        """Fill in CUDA events' DEVICE_TIMESTAMP field."""
        self.set_attribute(ActivityAttr.ENABLE_CUDA_EVENT_DEVICE_TIMESTAMPS, enabled)

    def set_hardware_tracing(self, bint enabled=True):
        """Time kernels with hardware events. Needs Blackwell, and must precede any context."""
        self.set_attribute(ActivityAttr.ENABLE_HES, enabled)

    def set_timestamp_callback(self, function):
        """Use a native `uint64_t function(void)` as the clock, or with None, CUPTI's own."""
        self.set_attribute(
            ActivityAttr.TIMESTAMP_CALLBACK, 0 if function is None else address(function)
        )
        self.keep_alive.append(function)

    def timestamp(self):
        """The time now, in nanoseconds, on the clock of this subscriber's records."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef uint64_t time = 0
        with nogil:
            result = abi.cuptiGetTimestamp_v2(handle, &time)
        check("cuptiGetTimestamp_v2", result)
        return time

    def set_buffer_callbacks(self, request, complete):
        """Register native v2 buffer callbacks, as addresses or ctypes functions."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef size_t on_request = address(request), on_complete = address(complete)
        with nogil:
            result = abi.cuptiActivityRegisterCallbacks_v2(
                handle,
                <abi.CUpti_BuffersCallbackRequestFunc_v2>on_request,
                <abi.CUpti_BuffersCallbackCompleteFunc_v2>on_complete,
            )
        check("cuptiActivityRegisterCallbacks_v2", result)
        self.keep_alive += [request, complete]

    def collect_buffers(self, size_t max_memory=64 << 20):
        """Register built-in buffer callbacks, which keep up to `max_memory` for `take_buffers`."""
        self.live()
        if self.queue is not None or max_memory == 0:
            raise UsageError("Call collect_buffers once, with a max_memory above 0.")
        self.queue = BufferQueue(max_memory)
        self.set_buffer_callbacks(*self.queue.callbacks["v2"])

    def take_buffers(self):
        """The buffers that CUPTI has delivered since the last call."""
        if self.queue is None:
            raise UsageError("Call collect_buffers before take_buffers.")
        return [Buffer(data, parse_layout(words)) for data, words in self.queue.take_raw()]

    def enable(self, kind, fields=None, *, bint dump=False, bint noisy_calls=False):
        """Record a kind with these fields, or with all of them.

        `dump` also reports the devices, contexts or streams that exist already. To change the
        fields, disable, flush, and enable again. Calls that frameworks make several times a
        launch are left out unless `noisy_calls` is set, from CUPTI 13.4 on.
        """
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUpti_ActivityConfig config
        kind = member(ActivityKind, kind)
        cdef abi.CUpti_ActivityKind which = kind
        cdef bytes ids = array("i", field_ids(kind, fields)).tobytes()
        memset(&config, 0, sizeof(config))
        config.fieldSelection.structSize = sizeof(config.fieldSelection)
        config.fieldSelection.numFields = len(ids) // sizeof(int)
        config.fieldSelection.pFieldIds = <int*><char*>ids
        # Claim only the members in use, which every version has.
        config.structSize = <char*>(&config.fieldSelection + 1) - <char*>&config
        with nogil:
            if dump:
                result = abi.cuptiActivityEnableAndDump_v2(handle, which, &config)
            else:
                result = abi.cuptiActivityEnable_v2(handle, which, &config)
        function = "cuptiActivityEnableAndDump_v2" if dump else "cuptiActivityEnable_v2"
        check(function, result, f"kind {kind.name}")
        self.kinds.add(kind)
        if kind in _calls.DOMAINS and not noisy_calls:
            for call in _calls.noisy(kind):
                self.filter(which, call, False)

    def disable(self, kind):
        """Stop recording a kind."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        kind = member(ActivityKind, kind)
        cdef abi.CUpti_ActivityKind which = kind
        with nogil:
            result = abi.cuptiActivityDisable_v2(handle, which, NULL)
        check("cuptiActivityDisable_v2", result, f"kind {kind.name}")
        self.kinds.discard(kind)

    def record_call(self, kind, call, bint record=True):
        """Turn the records of one RUNTIME or DRIVER call on or off, after enabling the kind."""
        kind = member(ActivityKind, kind)
        function = f"cuptiActivityEnable{kind.name.title()}Api_v2"
        for number in _calls.numbers(kind, call):
            check(function, self.filter(kind, number, record), f"call {call}")

    cdef int filter(self, abi.CUpti_ActivityKind kind, uint32_t call, bint record) except -1:
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUptiResult result = abi.CUPTI_SUCCESS
        with own_calls.suspended(), nogil:
            if kind == abi.CUPTI_ACTIVITY_KIND_RUNTIME:
                result = abi.cuptiActivityEnableRuntimeApi_v2(handle, call, record)
            else:
                result = abi.cuptiActivityEnableDriverApi_v2(handle, call, record)
        return result

    def dropped_records(self):
        """How many records were dropped for want of a buffer since the last call."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef size_t count = 0
        with nogil:
            result = abi.cuptiActivityGetNumDroppedRecords_v2(handle, NULL, 0, &count)
        check("cuptiActivityGetNumDroppedRecords_v2", result)
        return count

    def push_external_id(self, external_id, kind=ExternalCorrelationKind.CUSTOM0):
        """Tag this thread's recorded API calls with an id, until it is popped."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUpti_ExternalCorrelationKind which = member(ExternalCorrelationKind, kind)
        cdef uint64_t number = unsigned_number(external_id, 64, "An external id")
        with nogil:
            result = abi.cuptiActivityPushExternalCorrelationId_v2(handle, which, number)
        check("cuptiActivityPushExternalCorrelationId_v2", result)

    def pop_external_id(self, kind=ExternalCorrelationKind.CUSTOM0):
        """Remove and return this thread's latest id."""
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef abi.CUpti_ExternalCorrelationKind which = member(ExternalCorrelationKind, kind)
        cdef uint64_t external_id = 0
        with nogil:
            result = abi.cuptiActivityPopExternalCorrelationId_v2(handle, which, &external_id)
        check("cuptiActivityPopExternalCorrelationId_v2", result)
        return external_id

    def add_handler(self, domain, callback, handler):
        """Call `handler(Callback)` for one callback of a domain, or with None, for all of them.

        It runs inside the CUDA call, with the GIL. What it raises becomes a warning.
        """
        if not callable(handler):
            raise UsageError(f"A handler is a function that takes a Callback, not {handler!r}.")
        domain = member(CallbackDomain, domain)
        for number in callback_ids(domain, callback):
            self._switch(domain, number, True)
            self.handlers.add(domain, number, handler)

    def remove_handler(self, domain, callback, handler):
        """Undo one `add_handler`."""
        domain = member(CallbackDomain, domain)
        for number in callback_ids(domain, callback):
            self.handlers.remove(domain, number, handler)
            wanted = self.handlers.wanted(domain)
            if None not in wanted and number not in wanted:
                self._switch(domain, number, False)
                for other in wanted if number is None else ():
                    self._switch(domain, other, True)

    def _switch(self, abi.CUpti_CallbackDomain domain, callback, bint on):
        cdef abi.CUpti_SubscriberHandle handle = self.live()
        cdef bint whole = callback is None
        cdef uint32_t number = callback or 0
        cdef abi.CUptiResult result = abi.CUPTI_SUCCESS
        with own_calls.suspended(), nogil:
            if whole:
                result = abi.cuptiEnableDomain(on, handle, domain)
            else:
                result = abi.cuptiEnableCallback(on, handle, domain, number)
        check("cuptiEnableDomain" if whole else "cuptiEnableCallback", result)
