// Entries whose gradient is sparse in its first dimension: their kernels run on the rows that it stores.
//
// A row may be stored many times. A hash table groups the repeats, which are then added in the order in which they are
// stored, by one thread. So nothing is sorted, and the thread count cannot change a bit.
#include "native.h"

enum {
    ROWS_AHEAD = 3,    // rows lie far apart, so their memory is fetched some rows early,
    VALUES_AHEAD = 8,  // and so is that of the values,
    LINES_AHEAD = 8,   // up to so many cache lines of each
    NARROWEST = 16,    // a narrower row costs as much as one of so many elements
    INDEX_COST = 4,    // what grouping an index costs, in elements
    SLOTS_AHEAD = 16,  // a large hash table is beyond the nearest caches too
};

struct Rows {
    Rows *next;  // in the plan
    Entry *entry;
    int64_t width;                  // real numbers in a row
    int64_t strides[MAX_OPERANDS];  // in bytes, from one row to the next; 0 for a scalar
    uint32_t packed;                // a bit for each sparse state, whose k-th stored row belongs to the k-th group

    const char *values;
    int64_t value_stride;
    int value_dtype, sum_size;

    // The indices of sparse state come first, and then the gradient's.
    int64_t state_count, value_count;
    int64_t *indices;   // once grouped: each group's row
    int64_t count;      // of groups, or -1 until they are made
    uint32_t *starts;   // where each group begins in `members`
    uint32_t *members;  // places among the values, group by group
    char *sums;         // a row for each group
    bool are_summed;
    int step_cost;  // of a row in the present job, where adding a row of values costs 1
    int64_t start;  // among the work of all of a plan's rows
};

static void free_rows(Rows *rows) {
    free(rows->starts);
    free(rows->sums);
    free(rows);
}

int64_t width_of(const Rows *rows) { return rows->width; }

// Grouping

// Returns false if memory runs out. It sets no error, since it may run without the GIL.
static bool make_groups(Rows *rows) {
    int64_t total = rows->state_count + rows->value_count, *indices = rows->indices;
    int bits = 4;
    while ((int64_t)1 << bits < 2 * total) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    uint32_t *table = calloc(mask + 1 + rows->value_count, sizeof *table), count = 0;  // of groups, counted from 1
    uint32_t *starts = rows->starts = calloc(total + 2 + rows->value_count + VALUES_AHEAD, sizeof *starts);
    if (!table || !starts) return free(table), false;
    uint32_t *group_of = table + mask + 1;
    rows->members = starts + total + 2;

    for (int64_t k = 0; k < total; k++) {
        int64_t index = indices[k];
        if (k + SLOTS_AHEAD < total) PREFETCH(table + (scrambled(indices[k + SLOTS_AHEAD]) >> (64 - bits)));
        size_t slot = scrambled(index) >> (64 - bits);
        while (table[slot] && indices[table[slot] - 1] != index) slot = (slot + 1) & mask;
        uint32_t is_new = !table[slot], group = table[slot] | (-is_new & (count + 1));  // a branch would be a toss-up
        indices[count] = index;
        count += is_new;
        table[slot] = group;
        if (k >= rows->state_count) starts[(group_of[k - rows->state_count] = group) + 1]++;
    }
    for (uint32_t group = 2; group <= count; group++) starts[group] += starts[group - 1];
    for (int64_t k = 0; k < rows->value_count; k++) rows->members[starts[group_of[k]]++] = (uint32_t)k;
    free(table);

    if (!(rows->sums = malloc(count * rows->width * rows->sum_size + 1))) return false;
    rows->count = count;
    return true;
}

static void group_stretch(int64_t begin, int64_t end, void *first) {
    for (Rows *rows = first; rows; rows = rows->next)
        if (rows->count < 0 && begin <= rows->start && rows->start < end) make_groups(rows);
}

// The work that comes before a group, in elements. Frequent rows tend to come first, and take longer to sum.
static int64_t work_before(const Rows *rows, int64_t group) {
    int64_t units = rows->step_cost * group + (rows->are_summed ? 0 : rows->starts[group]);
    return units * (rows->width > NARROWEST ? rows->width : NARROWEST);
}

// Returns the first group whose work does not begin before `place`.
static int64_t group_at(const Rows *rows, int64_t place) {
    int64_t low = 0;
    for (int64_t high = rows->count; low < high;) {
        int64_t middle = (low + high) / 2;
        if (work_before(rows, middle) < place) low = middle + 1; else high = middle;
    }
    return low;
}

// A row that is read and written in a table costs about as much as two that are only read.
static int step_cost_of(const Signature *signature) {
    int cost = 1;
    for (int i = 0; i < signature->count; i++) cost += (signature->per_element & signature->written) >> i & 1 ? 2 : 0;
    return cost;
}

// Groups each entry's indices, unless that is done, and makes its count the amount of work in a step, or in summing.
int group_rows(Plan *plan, bool for_a_step) {
    int64_t total = 0, largest = 0;
    for (Rows *rows = plan->rows; rows; rows = rows->next) {
        int64_t work = rows->count < 0 ? INDEX_COST * rows->value_count + 1 : 0;
        rows->start = total + work / 2;  // the thread that has the middle takes it all
        total += work;
        if (work > largest) largest = work;
    }
    if (parallel_for(total, total - largest, 0, group_stretch, plan->rows)) return -1;
    for (Rows *rows = plan->rows; rows; rows = rows->next) {
        if (rows->count < 0) return PyErr_NoMemory(), -1;
        rows->step_cost = for_a_step ? step_cost_of(rows->entry->signature) : 1;
        rows->entry->count = work_before(rows, rows->count);
    }
    return 0;
}

// Summing. A sum is at least float32, since one of 16 bits soon stops growing.

static inline float as_float(uint32_t bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

static inline float from_bfloat16(uint16_t raw) { return as_float((uint32_t)raw << 16); }

static inline float from_float16(uint16_t raw) {
    uint32_t size = raw & 0x7FFF, gap = (127 - 15) << 23;  // between the two exponents' biases
    float value = size < 0x400 ? (float)size * 0x1p-24f : as_float((size << 13) + (size < 0x7C00 ? gap : 2 * gap));
    return raw & 0x8000 ? -value : value;
}

// Blocks of a fixed length become vector code without any flag for the compiler.
#define DEFINE_ADD(name, Stored, Sum, widen) \
    static void name(void *restrict sums, const char *restrict row, int64_t width, bool is_first) { \
        enum { BLOCK = 64 / sizeof(Sum) }; \
        Sum *sum = sums; \
        Stored raw[BLOCK]; \
        int64_t at = 0; \
        for (; at + BLOCK <= width; at += BLOCK) { \
            memcpy(raw, row + at * sizeof *raw, sizeof raw); \
            if (is_first) for (int i = 0; i < BLOCK; i++) sum[at + i] = widen(raw[i]); \
            else _Pragma("GCC unroll 16") for (int i = 0; i < BLOCK; i++) sum[at + i] += widen(raw[i]); \
        } \
        for (; at < width; at++) { \
            memcpy(raw, row + at * sizeof *raw, sizeof *raw); \
            sum[at] = is_first ? widen(*raw) : sum[at] + widen(*raw); \
        } \
    }
DEFINE_ADD(add_float32, float, float, )
DEFINE_ADD(add_float64, double, double, )
DEFINE_ADD(add_float16, uint16_t, float, from_float16)
DEFINE_ADD(add_bfloat16, uint16_t, float, from_bfloat16)

static void (*const adders[])(void *, const char *, int64_t, bool) = {
    [CODE_float32] = add_float32, [CODE_float64] = add_float64,
    [CODE_float16] = add_float16, [CODE_bfloat16] = add_bfloat16,
};

static inline void prefetch_row(const char *row, int64_t bytes) {
    if (bytes > LINES_AHEAD * CACHE_LINE) bytes = LINES_AHEAD * CACHE_LINE;
    for (uintptr_t line = (uintptr_t)row & -(uintptr_t)CACHE_LINE; line < (uintptr_t)row + bytes; line += CACHE_LINE)
        PREFETCH((char *)line);
}

// Returns a group's sum, which is in `sum`. With `may_alias`, a row that is its own sum stays where it is.
static inline char *sum_of(const Rows *rows, int64_t group, char *sum, bool may_alias) {
    const uint32_t *first = rows->members + rows->starts[group], *end = rows->members + rows->starts[group + 1];
    int size = item_size(rows->value_dtype);
    if (first == end) return memset(sum, 0, rows->width * rows->sum_size);
    for (const uint32_t *member = first; member < end; member++) {
        const char *row = rows->values + *member * rows->value_stride;
        prefetch_row(rows->values + member[VALUES_AHEAD] * rows->value_stride, rows->width * size);
        if (may_alias && end - first == 1 && size == rows->sum_size) return (char *)row;
        adders[rows->value_dtype](sum, row, rows->width, member == first);
    }
    return sum;
}

static void sum_stretch(int64_t begin, int64_t end, void *first) {
    for (const Rows *rows = first; rows; rows = rows->next) {
        int64_t last = rows->are_summed ? 0 : group_at(rows, end - rows->start);
        for (int64_t group = last ? group_at(rows, begin - rows->start) : 0; group < last; group++)
            sum_of(rows, group, rows->sums + group * rows->width * rows->sum_size, false);
    }
}

// Makes each entry's gradient a dense array of its sums, for a norm. A step that follows reads them too.
int sum_rows(Plan *plan) {
    if (group_rows(plan, false)) return -1;
    int64_t total = 0;
    for (Rows *rows = plan->rows; rows; rows = rows->next) {
        rows->start = total;
        total += rows->are_summed ? 0 : rows->entry->count;
    }
    if (parallel_for(total, total, 0, sum_stretch, plan->rows)) return -1;
    for (Rows *rows = plan->rows; rows; rows = rows->next) {
        rows->are_summed = true;
        rows->entry->count = rows->count * rows->width;
        plan->data[rows->entry->first + rows->entry->signature->gradient] = rows->sums;
    }
    return 0;
}

// Stepping

// Runs a kernel on the rows whose work begins in [begin, end). Without a norm, each is summed just before its turn.
void run_rows(const Plan *plan, const Entry *entry, ElementLoop kernel, const double *uniforms, int64_t begin,
              int64_t end) {
    const Rows *rows = entry->rows;
    char *const *bases = plan->data + entry->first, *data[MAX_OPERANDS];
    int operands = entry->signature->count, gradient = entry->signature->gradient;
    int64_t first = group_at(rows, begin), last = group_at(rows, end), sum_bytes = rows->width * rows->sum_size;

    int64_t bytes[MAX_OPERANDS];  // to fetch of each row
    for (int i = 0; i < operands; i++) {
        bool is_scattered = i != gradient && rows->strides[i] && !(rows->packed >> i & 1);
        int64_t width = entry->signature->reduced[i] || entry->signature->per_block >> i & 1 ? 1 : rows->width;
        bytes[i] = is_scattered ? width * item_size(plan->dtypes[entry->first + i] & ~COMPLEX) : 0;
    }
    for (int64_t group = first - ROWS_AHEAD; group < last && rows->width; group++) {
        for (int i = 0; i < operands && group + ROWS_AHEAD < last; i++)
            if (bytes[i]) prefetch_row(bases[i] + rows->indices[group + ROWS_AHEAD] * rows->strides[i], bytes[i]);
        if (group < first) continue;
        int64_t row = rows->indices[group];
        for (int i = 0; i < operands; i++)
            if (i != gradient) data[i] = bases[i] + (rows->packed >> i & 1 ? group : row) * rows->strides[i];
        data[gradient] = rows->are_summed ? rows->sums + group * sum_bytes
                                          : sum_of(rows, group, rows->sums + first * sum_bytes, true);
        kernel(data, uniforms, 0, rows->width, row * rows->width);
    }
}

// Checking. As in check.c, no Python code runs meanwhile.

// Narrows a view to its first row, and returns the bytes from one row to the next.
static int64_t narrow_to_row(View *view) {
    int64_t stride = *view->strides++ * item_size(view->dtype);
    view->sizes++;
    view->dim--;
    view->count = 1;
    for (int64_t d = 0; d < view->dim; d++) view->count *= view->sizes[d];
    return stride;
}

static int64_t index_at(const View *indices, int64_t k) {
    int64_t index;
    return memcpy(&index, indices->data + k * indices->strides[1] * sizeof index, sizeof index), index;
}

// Copies indices, which other code could change before the kernels run. Returns whether all are in range.
static bool copy_indices(const View *indices, int64_t table_rows, int64_t *copy) {
    bool are_in_range = true;
    for (int64_t k = 0; k < indices->count; k++)
        are_in_range &= (uint64_t)(copy[k] = index_at(indices, k)) < (uint64_t)table_rows;
    return are_in_range;
}

static bool are_equal(const View *indices, const View *others) {
    bool are_same = indices->count == others->count;
    for (int64_t k = 0; are_same && k < indices->count; k++) are_same = index_at(indices, k) == index_at(others, k);
    return are_same;
}

// Groups the indices now. Returns whether the groups are the rows of the state, which then has all, and none twice.
static bool has_groups_of(Rows *rows, const Sparse *state) {
    bool are_same = copy_indices(&state->indices, state->table_rows, rows->indices) && make_groups(rows) &&
                    rows->count == rows->state_count;
    for (int64_t k = 0; are_same && k < rows->count; k++) are_same = rows->indices[k] == index_at(&state->indices, k);
    return are_same;
}

// The memory of a sparse operand's values takes the place of the span that check.c gave to its object.
static Span *hold_values(Plan *plan, const Entry *entry, int i, const View *values, Span *spans, Span *end) {
    if (!values->bytes) return end;
    while (spans < end && spans->begin != (uintptr_t)plan->objects[entry->first + i]) spans++;
    uintptr_t begin = (uintptr_t)values->data;
    *spans = (Span){begin, begin + values->bytes, (uint32_t)(entry - plan->entries), written_by(plan, entry) >> i & 1,
                    values->begins_allocation};
    hold_storage(plan->storages[entry->first + i] = values->storage);
    return end + (spans == end);
}

// Returns whether an operand's rows are like the gradient's, and apart. Sparse state must all have the same indices.
static bool suits_rows(Plan *plan, Rows *rows, int i, const Sparse *gradient, Sparse *state) {
    const Signature *signature = rows->entry->signature;
    Py_ssize_t at = rows->entry->first + i;
    Sparse operand;
    View *view = &operand.values;
    if (i && signature->sparse >> i & 1 && inspect_sparse(plan->objects[at], NULL, &operand)) {
        if (rows->packed && !are_equal(&operand.indices, &state[0].indices)) return false;
        state[0] = state[i] = operand;
        rows->packed |= 1u << i;
        plan->data[at] = view->data;
        plan->dtypes[at] = (unsigned char)view->dtype;
    } else if (inspect(plan->objects[at], rows->entry->param, view) ||
               (view->dtype >= FIRST_INTEGER && signature->dtypes[i] < 0)) {
        return false;
    } else if (!(signature->per_element >> i & 1)) {
        return true;
    } else if (signature->per_block >> i & 1) {  // blocks follow the table's memory, and must not cross rows
        int64_t blocks = rows->width / signature->block_size;
        rows->strides[i] = blocks * item_size(view->dtype);
        return rows->width % signature->block_size == 0 && view->count == blocks * gradient->table_rows && is_dense(view) &&
               rows->strides[0] == rows->width * item_size(plan->dtypes[rows->entry->first]);
    } else {
        operand.table_rows = view->dim ? view->sizes[0] : -1;
    }
    if (operand.table_rows != gradient->table_rows) return false;
    bool is_single = view->sizes[0] <= 1;
    rows->strides[i] = narrow_to_row(view);
    bool is_alike = signature->reduced[i] ? view->count == 1 : !compare(view, &gradient->values);
    return is_alike && (is_single || rows->strides[i] >= view->count * item_size(view->dtype));
}

// Takes a second look at an entry that has an opaque operand, and whose spans are [spans, end). If its gradient stores
// rows, a norm's kernel can read it, and if the signature allows, the entry's kernel can take it.
// Returns the new end of the spans. Where memory runs out, the entry stays as it was.
Span *check_rows(Plan *plan, Entry *entry, Span *spans, Span *end) {
    const Signature *signature = entry->signature;
    int gradient = signature->gradient;
    Sparse stored, state[MAX_OPERANDS];  // the first operand is never sparse state, so `state[0]` has the latest one
    if (entry->path != KERNEL || entry->device != HOST || !(plan->allowed_devices >> HOST & 1) ||
        !inspect_sparse(plan->objects[entry->first + gradient], entry->param, &stored))
        return end;
    View values = stored.values;
    Rows found = {.next = plan->rows, .entry = entry, .values = values.data, .value_dtype = values.dtype & ~COMPLEX,
                .value_stride = narrow_to_row(&stored.values), .value_count = stored.indices.count, .count = -1};
    found.width = stored.values.count * (values.dtype & COMPLEX ? 2 : 1);
    found.sum_size = found.value_dtype == CODE_float64 ? sizeof(double) : sizeof(float);
    if (!is_dense(&stored.values)) return end;

    bool is_mapped = signature->sparse && !plan->writes_gradients && !(entry->reasons & ~(OPAQUE | LAYOUT));
    if (signature->needs_schedule && values.dim != 2) is_mapped = false;  // a rule's rows are those of a matrix
    for (int i = 0; is_mapped && i < signature->count; i++)
        if (i != gradient && plan->objects[entry->first + i] != Py_Ellipsis)
            is_mapped = suits_rows(plan, &found, i, &stored, state);
    if (!is_mapped) found.packed = 0;
    if (found.packed) found.state_count = state[0].indices.count;

    int64_t total = found.state_count + found.value_count;
    Rows *rows = total < INT32_MAX ? malloc(sizeof found + total * sizeof *found.indices) : NULL;
    if (!rows) return end;
    *(plan->rows = rows) = found;
    rows->indices = (int64_t *)(rows + 1);
    bool is_good = copy_indices(&stored.indices, stored.table_rows, rows->indices + found.state_count);
    if (is_good && found.packed) is_good = has_groups_of(rows, &state[0]);
    if (!is_good) return plan->rows = found.next, free_rows(rows), end;

    entry->rows = rows;
    entry->gradient_reasons = 0;
    if (is_mapped) entry->reasons = 0;
    int sum_dtype = found.value_dtype == CODE_float64 ? CODE_float64 : CODE_float32;
    plan->dtypes[entry->first + gradient] = (unsigned char)(sum_dtype | (values.dtype & COMPLEX));
    for (int i = 0; i < signature->count; i++)
        if (i == gradient || found.packed >> i & 1)
            end = hold_values(plan, entry, i, i == gradient ? &values : &state[i].values, spans, end);
    return end;
}

void forget_rows(Plan *plan) {
    for (Rows *rows; (rows = plan->rows); free_rows(rows)) {
        plan->rows = rows->next;
        rows->entry->rows = NULL;
    }
}
