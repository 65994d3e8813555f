"""How deeply JSON text nests, found without parsing it."""


def measure(const unsigned char[::1] text):
    """The greatest depth of brackets, and whether any bracket or string is left open."""
    cdef Py_ssize_t at = 0, size = text.shape[0], depth = 0, deepest = 0
    cdef unsigned char byte
    with nogil:
        while at < size:
            byte = text[at]
            at += 1
            if byte == c'"':
                while at < size and text[at] != c'"':
                    at += 2 if text[at] == c"\\" else 1
                at += 1
            elif byte == c"[" or byte == c"{":
                depth += 1
                deepest = max(deepest, depth)
            elif byte == c"]" or byte == c"}":
                depth -= 1
    return deepest, depth > 0 or at > size
