"""The origin of what the calling thread is doing now: its stack, autograd node and operator."""

from libc.string cimport strlen

from cuda_monitor._native.host.thread_state cimport DEEPEST_OPERATOR, OpenOperator
from cuda_monitor._native.origins cimport tree
from cuda_monitor._native.origins.autograd cimport follow_autograd
from cuda_monitor._native.origins.scope_history cimport add_scopes, enter_scope, mark_scopes
from cuda_monitor._native.origins.stacks cimport current_stack
from cuda_monitor._native.system cimport atomic_get, atomic_set, pthread_atfork

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*)
    void PyErr_Clear()

cdef size_t is_on


def turn(bint on):
    """Whether origins are found at all. While they are not, every one is 0."""
    atomic_set(&is_on, on)


cdef uint32_t current_origin(ThreadState* thread, bint with_scopes) noexcept nogil:
    if not atomic_get(&is_on):
        return 0
    cdef uint32_t origin = follow_autograd(thread, current_stack(thread))
    cdef size_t depth = min(thread.operator_depth, <size_t>DEEPEST_OPERATOR)
    if with_scopes or depth:
        tree.lock()
        if with_scopes:
            origin = add_scopes(origin, mark_scopes(), False)
        if depth:
            origin = add_operator(origin, &thread.operators[depth - 1])
        tree.unlock()
    return origin


cdef uint32_t add_operator(uint32_t origin, OpenOperator* opened) noexcept nogil:
    if not opened.name_id:
        opened.name_id = tree.intern_text(opened.name, strlen(opened.name), tree.STACK)
        opened.inputs_id = tree.intern_text(
            opened.inputs, opened.input_words * sizeof(opened.inputs[0]), tree.DETAIL
        )
    return (
        tree.child(origin, tree.OPERATOR, opened.name_id, opened.inputs_id, tree.DETAIL)
        or tree.child(origin, tree.OPERATOR, opened.name_id, 0, tree.STACK)
        or origin
    )


cdef uint64_t note_scope(str name) noexcept:
    """Call as a scope is entered. Unless the result is 0, give it to `leave_scope` afterwards."""
    cdef Py_ssize_t size = 0
    if not is_on:
        return 0
    cdef const char* text = PyUnicode_AsUTF8AndSize(name, &size)
    if text == NULL:
        PyErr_Clear()
        return 0
    return enter_scope(text, size)


cdef void turn_off() noexcept nogil:
    atomic_set(&is_on, False)


pthread_atfork(NULL, NULL, turn_off)
