"""The kernels of the GPU tests, as PTX that the driver compiles for whichever device is there.

All take the same two arguments, an address and a number of nanoseconds, and any name.
"""

_HEADER = """
.version 7.0
.target sm_75
.address_size 64
"""

_ENTRY = """
.visible .entry {name}(.param .u64 address, .param .u64 nanoseconds)
{{
    .reg .pred %p;
    .reg .b32 %word, %index;
    .reg .b64 %address, %deadline, %now;
    ld.param.u64 %address, [address];
    ld.param.u64 %deadline, [nanoseconds];
    {body}
    ret;
}}
"""

COUNT = (
    "mov.u32 %word, 0;"
    + "".join(
        f"mov.u32 %index, %{register}.{axis}; or.b32 %word, %word, %index;"
        for register in ("tid", "ctaid")
        for axis in "xyz"
    )
    + "setp.eq.u32 %p, %word, 0; @%p red.global.add.u64 [%address], 1;"
)
"""The grid's first thread adds one to the counter at the address."""

SPIN = """
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %deadline, %now;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %deadline;
    @%p bra AGAIN;
"""
"""Runs for the given time."""

WAIT = """
    st.volatile.global.u32 [%address+4], 1;
    membar.sys;
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %deadline, %now;
AGAIN:
    ld.volatile.global.u32 %word, [%address];
    mov.u64 %now, %globaltimer;
    setp.eq.u32 %p, %word, 0;
    setp.lt.and.u64 %p, %now, %deadline, %p;
    @%p bra AGAIN;
"""
"""Sets the second word at the address, then runs until the first is set or the time is up."""

FAULT = "trap;"
"""Leaves the context with a sticky error."""


def module(bodies):
    """The null-terminated text of a module with a kernel for each `{name: body}`."""
    entries = [_ENTRY.format(name=name, body=body) for name, body in bodies.items()]
    return "".join([_HEADER, *entries, "\0"]).encode()
