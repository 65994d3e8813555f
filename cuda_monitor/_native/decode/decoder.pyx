"""Turn buffers of records into rows, following each buffer's own layout."""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset
from posix.unistd cimport getpid

from cuda_monitor._native.workarounds.stale_names cimport launched_name
from cuda_monitor._native.buffers.memory cimport SLACK, block_extend, block_free, block_take
from cuda_monitor._native.decode.plan cimport (
    CALL_NAME,
    COPY,
    HIGH_HALF,
    KIND_BITS,
    LOW_HALF,
    NARROW,
    NOTED_NAME,
    PART,
    SIGNED,
    STRING,
    WORDS,
    FieldLayout,
    KindLayout,
    plan_clear,
    plan_compile,
)
from cuda_monitor._native.decode.hot_loop cimport (
    Cursor,
    RecordRun,
    cache_entry,
    check_order,
    copy_record,
    copy_run,
)
from cuda_monitor._native.decode.strings cimport intern, strings_take
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    load32,
    load64,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    store32,
)

from array import array

from cuda_monitor._native.decode.plan import READS

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()

BUFFER_SLACK = SLACK

cdef uint32_t LARGEST_STRIDE = 1 << 20


cdef void* allocate(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


@cython.final
cdef class Decoder:
    """One monitor's rows and strings. Set it up, then let one thread decode and another take."""

    def __cinit__(self, Budget budget not None, known_kinds):
        pthread_mutex_init(&self.lock, NULL)
        self.pid = getpid()
        self.budget = budget
        self.keep_alive = []
        for kind in known_kinds:
            if 0 <= kind < MAX_KINDS:
                self.wanted[<int>ACTIVITY][kind].known = True
        for kind in range(MAX_KINDS):
            self.wanted[<int>CALL_LOG][kind].known = True

    def __dealloc__(self):
        cdef size_t i, channel
        if self.pid != getpid():
            return  # The fork may have caught the decoding thread halfway through a change.
        for i in range(MAX_KINDS):
            block_free(&self.tables[i].block)
            for channel in range(2):
                free(self.wanted[channel][i].columns)
                free(self.wanted[channel][i].call_names)
                plan_clear(&self.compiled[channel].plans[i])
        free(self.compiled[0].layout)
        free(self.compiled[1].layout)
        block_free(&self.strings.text)
        block_free(&self.strings.slots)

    def add_table(self, size_t row_size, bint timed):
        """Add a table, and return its index. A `timed` row begins with `start` and `end`."""
        if self.table_count == MAX_KINDS or row_size < (16 if timed else 1):
            raise ValueError("too many tables, or too small a row")
        self.tables[self.table_count].block.may_spill = True
        self.tables[self.table_count].row_size = row_size
        self.tables[self.table_count].timed = timed
        self.table_count += 1
        return self.table_count - 1

    def add_kind(self, size_t kind, size_t table, columns, bint logged=False):
        """Send a kind's records to a table. A `logged` kind is one of the call log's.

        A column is (field, read, skip, guard, guard_value, offset, size): see `plan.pxd`.
        """
        if kind >= MAX_KINDS or table >= self.table_count or self.wanted[logged][kind].table:
            raise ValueError("no such kind or table, or the kind has a table already")
        cdef WantedKind* wanted = &self.wanted[logged][kind]
        wanted.columns = <WantedColumn*>allocate(len(columns), sizeof(WantedColumn))
        for field, read, skip, guard, guard_value, offset, size in columns:
            narrowest = 4 if read in ("string", "noted_name", "call_name") else 1
            if size < narrowest or offset + size > self.tables[table].row_size:
                raise ValueError("a column does not fit its row")
            if read in ("words", "noted_name") and guard is None:
                raise ValueError(f"a {read} column needs a guard field")
            wanted.columns[wanted.column_count] = WantedColumn(
                field, READS[read], skip, -1 if guard is None else guard, guard_value, offset,
                size, False
            )
            wanted.column_count += 1
            self.follows_pointers |= read in ("pointee", "words")
        wanted.filter = -1
        wanted.table = &self.tables[table]

    def name_calls(self, size_t kind, int field, names, bint others, bint logged=False):
        """Name an API kind's calls by the number in `field`. A call named None is left out.

        `others` says whether to keep calls whose number is past the end of `names`.
        """
        if kind >= MAX_KINDS or self.wanted[logged][kind].call_names:
            raise ValueError("no such kind, or its calls have names already")
        cdef WantedKind* wanted = &self.wanted[logged][kind]
        names = tuple(names)
        self.keep_alive.append(names)
        wanted.call_names = <const char**>allocate(len(names), sizeof(char*))
        for number, name in enumerate(names):
            if name is not None:
                wanted.call_names[number] = <const char*>name
        wanted.call_count = len(names)
        wanted.other_calls = others
        wanted.filter = field

    def mute(self, size_t kind, bint is_muted, bint logged=False):
        """Pass over a kind's records, or take them again. Call while nothing is being decoded."""
        if kind < MAX_KINDS:
            self.wanted[logged][kind].is_muted = is_muted

    @property
    def has_dropped(self):
        """Whether any record has found no room since the last `take`."""
        return atomic_get(&self.dropped) != 0

    def replay(self, buffer, layout, pointers=None, bint logged=False):
        """Decode a saved buffer, which must have `BUFFER_SLACK` spare bytes at its end.

        `layout` is an `array("I")`. `pointers` maps the addresses in the records to the bytes
        that were there, and any other address reads as null. Without it they are followed.
        A `logged` buffer is a call log.
        """
        cdef bytes data = bytes(buffer), words = bytes(layout), table = None
        cdef const uint8_t* start = data
        cdef const uint8_t* first_word = words
        cdef size_t size = max(len(data) - SLACK, 0), count = len(words) // 4
        if pointers is not None:
            entries = array("Q")
            for address, value in sorted(pointers.items()):
                entries.extend((address, <size_t><const char*>value, len(value)))
            table = entries.tobytes()
            self.replay_pointers = <const uint64_t*><const char*>table
            self.replay_count = len(pointers)
        with nogil:
            self.decode(<Channel>logged, start, size, <const uint32_t*>first_word, count)
        self.replay_pointers = NULL

    def rewind(self):
        """Forget the rows but keep their memory, to time decoding without page faults."""
        cdef size_t i
        for i in range(self.table_count):
            self.tables[i].block.used = 0

    def take(self, int64_t now=0):
        """Give up what was decoded: (tables, strings, dropped, unknown).

        A table is (its rows' memory, whether they are valid and in order, the offsets of the
        columns that some layout lacked). A journal ends its entry at `now`.
        """
        cdef size_t i, j, channel
        cdef RowBlock* table
        cdef const WantedKind* wanted
        # With the GIL: waiting for it while holding the lock would stall decoding, or deadlock.
        # So could a finalizer, and before Python 3.12 any allocation can run one.
        cdef bint collects = PyGC_Disable()
        pthread_mutex_lock(&self.lock)
        try:
            if self.before_take:
                self.before_take(now)
            tables = []
            for i in range(self.table_count):
                table = &self.tables[i]
                is_tidy = table.timed and not table.order.faults >> 63
                tables.append((block_take(&table.block, self.budget), is_tidy, set()))
                table.order = TimeOrder(0, 0)
            for channel in range(2):
                for i in range(MAX_KINDS):
                    wanted = &self.wanted[channel][i]
                    for j in range(wanted.column_count):
                        if wanted.columns[j].absent:
                            tables[wanted.table - &self.tables[0]][2].add(wanted.columns[j].offset)
            taken = tables, strings_take(&self.strings, self.budget), self.dropped, self.unknown
            self.unknown = 0
            atomic_set(&self.dropped, 0)
            return taken
        finally:
            pthread_mutex_unlock(&self.lock)
            if collects:
                PyGC_Enable()

    cdef void decode(
        self, Channel channel, const uint8_t* data, size_t size, const uint32_t* layout,
        size_t words
    ) noexcept nogil:
        """Decode a buffer. `SLACK` bytes past its end must be readable."""
        cdef const uint8_t* end = data + size
        cdef const Plan* plan
        cdef const WantedKind* wanted
        cdef uint32_t kind
        pthread_mutex_lock(&self.lock)
        # A name's address can be reused once its module is unloaded, so trust it for one buffer.
        memset(self.cache, 0, sizeof(self.cache))
        if self.prepare(channel, layout, words):
            while end - data >= 4:
                kind = load32(data) & KIND_BITS
                if kind >= MAX_KINDS:
                    break
                plan = &self.compiled[<int>channel].plans[kind]
                wanted = &self.wanted[<int>channel][kind]
                if plan.stride == 0 or plan.stride > <size_t>(end - data):
                    break
                if wanted.table == NULL or wanted.is_muted:
                    self.unknown += wanted.table == NULL and not wanted.known
                elif plan.readable and kind == load32(data):
                    if plan.filter_source < 0 or is_wanted_call(
                        wanted, load32(data + plan.filter_source)
                    ):
                        self.decode_record(plan, wanted, data)
                else:
                    self.unknown += 1
                data = self.copy_plainly(channel, data + plan.stride, end)
        self.unknown += data != end
        pthread_mutex_unlock(&self.lock)

    cdef bint prepare(self, Channel channel, const uint32_t* layout, size_t words) noexcept nogil:
        """Compile the plans for `layout`, unless it is the same as last time."""
        cdef LayoutPlans* compiled = &self.compiled[<int>channel]
        cdef const KindLayout* kind
        cdef WantedKind* wanted
        cdef Plan* plan
        cdef size_t at
        if words == 0:
            return False
        if words == compiled.words and memcmp(layout, compiled.layout, 4 * words) == 0:
            return True
        for at in range(MAX_KINDS):
            plan_clear(&compiled.plans[at])
        free(compiled.layout)
        compiled.layout = <uint32_t*>malloc(4 * words)
        compiled.words = words if compiled.layout else 0
        if compiled.layout:
            memcpy(compiled.layout, layout, 4 * words)
        at = 0
        while 4 * (words - at) >= sizeof(KindLayout):
            kind = <const KindLayout*>(layout + at)
            at += (sizeof(KindLayout) + kind.field_count * sizeof(FieldLayout)) // 4
            if at > words:
                break
            if kind.kind >= MAX_KINDS or not 4 <= kind.stride <= LARGEST_STRIDE:
                continue
            plan = &compiled.plans[kind.kind]
            wanted = &self.wanted[<int>channel][kind.kind]
            plan_clear(plan)
            plan.stride = kind.stride
            if wanted.table:
                plan_compile(
                    plan, kind, wanted.columns, wanted.column_count, wanted.table.row_size,
                    wanted.filter
                )
        return True

    cdef const uint8_t* copy_plainly(
        self, Channel channel, const uint8_t* record, const uint8_t* end
    ) noexcept nogil:
        """The hot loop. Returns the first record that needs more than moves and a cached string."""
        cdef const Plan* plans = self.compiled[<int>channel].plans
        cdef const WantedKind* kinds = self.wanted[<int>channel]
        cdef const Plan* plan
        cdef const WantedKind* wanted
        cdef const Cached* cached
        cdef RowBlock* table
        cdef uint8_t* row
        cdef uint64_t pointer
        cdef size_t kind, used, stride
        while True:
            kind = load32(record)  # At the end of the buffer, this reads its slack.
            if kind >= MAX_KINDS:
                return record
            plan, wanted = plans + kind, kinds + kind
            stride = plan.stride
            if not plan.is_plain or wanted.is_muted or stride > <size_t>(end - record):
                return record
            table = wanted.table
            row, used = table.block.data + table.block.used, table.block.used + table.row_size
            if used > table.block.reserved:
                return record
            if plan.string.read == COPY:
                copy_record(plan.moves, plan.move_count, row, record)
            else:
                pointer = string_address(&plan.string, wanted, record)
                cached = cache_entry(self.cache, pointer)
                if cached.pointer != pointer or pointer == 0:
                    return record
                copy_record(plan.moves, plan.move_count, row, record)
                store32(row + plan.string.target, cached.id)
            table.block.used = used
            check_order(&table.order, row)
            record += stride
            if load32(record) == kind and plan.string.read in (COPY, STRING):
                record = self.copy_same_kind(plan, table, record, end)

    cdef const uint8_t* copy_same_kind(
        self, const Plan* plan, RowBlock* table, const uint8_t* record, const uint8_t* end
    ) noexcept nogil:
        """As `copy_plainly`, but twice as fast, for as long as the kind stays the same."""
        cdef Block* block = &table.block
        cdef Cached* cache = &self.cache[0] if plan.string.read == STRING else NULL
        cdef RecordRun run = RecordRun(
            plan.moves, plan.stride, table.row_size, cache, plan.string.source, plan.string.target
        )
        cdef Cursor cursor = Cursor(record, block.data + block.used, table.order)
        cdef size_t room = (block.reserved - block.used) // table.row_size
        copy_run(plan.move_count, run, &cursor, min(room, <size_t>(end - record) // run.stride))
        block.used, table.order = cursor.row - block.data, cursor.order
        return cursor.record

    cdef void decode_record(
        self, const Plan* plan, const WantedKind* wanted, const uint8_t* record
    ) noexcept nogil:
        cdef RowBlock* table = wanted.table
        cdef size_t i
        if table.block.used + table.row_size > table.block.reserved:
            if not block_extend(&table.block, self.budget, table.row_size):
                atomic_add(&self.dropped, 1)
                return
        cdef uint8_t* row = table.block.data + table.block.used
        copy_record(plan.moves, plan.move_count, row, record)
        for i in range(plan.step_count):
            if not self.run_step(&plan.steps[i], wanted, record, row):
                return
        table.block.used += table.row_size
        check_order(&table.order, row)

    cdef bint run_step(
        self, const PlanStep* step, const WantedKind* wanted, const uint8_t* record, uint8_t* row
    ) noexcept nogil:
        """Fill one column. False if the record is lost, in which case it has been counted."""
        cdef const WantedColumn* column = step.column
        cdef const uint8_t* source = record + step.source
        cdef uint8_t* target = row + step.target
        cdef size_t size = column.size, i
        cdef uint32_t number
        cdef uint64_t pointer
        cdef Cached* cached
        cdef int64_t string_id
        cdef uint8_t fill
        cdef const char* text = NULL
        if step.read == STRING or step.read == NOTED_NAME or step.read == CALL_NAME:
            if step.read == NOTED_NAME:
                text = launched_name(load32(record + step.guard_source))
            elif step.read == CALL_NAME and load32(source) < wanted.call_count:
                text = wanted.call_names[load32(source)]
            pointer = <uint64_t>text
            if text == NULL and step.read != CALL_NAME:
                pointer = load64(source)
                text = <const char*>self.follow(pointer, 0)
            cached = cache_entry(self.cache, pointer)
            if cached.pointer != pointer:
                string_id = intern(&self.strings, self.budget, text)
                if string_id < 0:
                    atomic_add(&self.dropped, 1)
                    return False
                cached[0] = Cached(pointer, string_id)
            store32(target, cached.id)
        elif step.read == LOW_HALF or step.read == HIGH_HALF:
            target[0] = source[0] & 15 if step.read == LOW_HALF else source[0] >> 4
        elif step.read == SIGNED:
            memset(target + step.size, 0xFF * (source[step.size - 1] >> 7), size - step.size)
        elif step.read == NARROW:
            fill = 0xFF * (source[size - 1] >> 7) if column.read == SIGNED else 0
            for i in range(size, step.size):
                if source[i] != fill:
                    self.unknown += 1
                    return False
        else:
            number = load32(record + step.guard_source) if step.guard_source >= 0 else 0
            if step.read == WORDS:
                size = min(size, 4 * <size_t>number)
            elif step.guard_source >= 0 and number != column.guard_value:
                return True
            if step.read != PART:
                source = self.follow(load64(source), column.skip + size)
            if source:
                memcpy(target, source + column.skip, size)
        return True

    cdef const uint8_t* follow(self, uint64_t pointer, size_t size) noexcept nogil:
        """Where a pointer in a record leads: in a replay, to at least `size` saved bytes."""
        cdef size_t low = 0, high = self.replay_count if pointer else 0, middle
        cdef const uint64_t* entry
        if self.replay_pointers == NULL:
            return <const uint8_t*>pointer
        while low < high:
            middle = (low + high) // 2
            entry = self.replay_pointers + 3 * middle
            if entry[0] == pointer:
                return <const uint8_t*>entry[1] if entry[2] >= size else NULL
            low, high = (middle + 1, high) if entry[0] < pointer else (low, middle)
        return NULL


cdef inline bint is_wanted_call(const WantedKind* wanted, uint32_t number) noexcept nogil:
    return wanted.call_names[number] != NULL if number < wanted.call_count else wanted.other_calls


cdef inline uint64_t string_address(
    const PlanStep* step, const WantedKind* wanted, const uint8_t* record
) noexcept nogil:
    """Where a step's text is. For a call that is left out, or has no name, this is 0."""
    cdef const uint8_t* source = record + step.source
    cdef uint32_t number = load32(source)
    cdef const char* noted
    if step.read == CALL_NAME:
        return <uint64_t>wanted.call_names[number] if number < wanted.call_count else 0
    if step.read == NOTED_NAME:
        noted = launched_name(load32(record + step.guard_source))
        if noted:
            return <uint64_t>noted
    return load64(source)
