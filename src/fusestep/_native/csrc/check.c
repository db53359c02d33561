// Checks every tensor of a plan, and chooses the entries that kernels take. No Python code runs meanwhile.
#include "native.h"

// Whether the elements fill their span, in any order of dimensions.
bool is_dense(const View *view) {
    int64_t covered = 1;
    while (covered < view->count) {
        int64_t d = view->dim - 1;
        while (d >= 0 && (view->strides[d] != covered || view->sizes[d] == 1)) d--;
        if (d < 0) return false;
        covered *= view->sizes[d];
    }
    return true;
}

// Returns the reasons not to walk two tensors' memory side by side.
int compare(const View *view, const View *first) {
    if (view->dim != first->dim || (view->dtype ^ first->dtype) & COMPLEX) return MISMATCH;
    int reasons = 0;
    for (int64_t d = 0; d < view->dim; d++) {
        if (view->sizes[d] != first->sizes[d]) return MISMATCH;
        if (view->strides[d] != first->strides[d] && view->sizes[d] != 1 && view->count) reasons = LAYOUT;
    }
    return reasons;
}

// Returns the reasons not to take a tensor for a vector with a value for each block of another.
static int compare_blocks(const View *view, const View *first, int64_t block_size) {
    if (view->dim != 1 || view->count != (first->count + block_size - 1) / block_size) return MISMATCH;
    return is_dense(view) ? 0 : LAYOUT;
}

// The same for state that lacks some dimensions, or has size 1 in them. It must be contiguous.
static int compare_reduced(const View *view, const View *first, uint32_t reduced) {
    bool keeps_dims = view->dim == first->dim;
    int64_t kept = view->dim - 1, stride = 1, reasons = 0;
    for (int64_t d = first->dim - 1; d >= 0; d--, reduced >>= 1) {
        if (reduced & 1 && !keeps_dims) continue;
        if (kept < 0 || view->sizes[kept] != (reduced & 1 ? 1 : first->sizes[d])) return MISMATCH;
        if (view->strides[kept] != stride && view->sizes[kept] != 1 && view->count) reasons = LAYOUT;
        stride *= view->sizes[kept--];
    }
    return kept >= 0 || view->dtype & COMPLEX ? MISMATCH : (int)reasons;
}

// A scheduled entry's schedule depends on its shape, which is copied while it is known to be right.
static int keep_shape(Plan *plan, const Entry *entry, const View *view) {
    if (!plan->shapes && !(plan->shapes = malloc(plan->size * sizeof *plan->shapes))) return LAYOUT;
    if (view->dim > MAX_DIMS || view->dtype & COMPLEX) return view->dtype & COMPLEX ? MISMATCH : LAYOUT;
    int64_t *shape = plan->shapes[entry - plan->entries];
    shape[0] = view->dim;
    memcpy(shape + 1, view->sizes, view->dim * sizeof *shape);
    memcpy(shape + 1 + view->dim, view->strides, view->dim * sizeof *shape);
    return 0;
}

// Returns the reasons that an operand has beside the entry's first, which is NULL if that could not be seen.
static int check_operand(Plan *plan, Entry *entry, int i, View *view, const View *first) {
    bool is_per_element = entry->signature->per_element >> i & 1;
    int reasons = 0;
    if (!is_per_element) reasons |= view->count == 1 && view->dtype <= CODE_float64 ? 0 : MISMATCH;
    else if (entry->signature->per_block >> i & 1)
        reasons |= first ? compare_blocks(view, first, entry->signature->block_size) : 0;
    else if (entry->signature->reduced[i])
        reasons |= first ? compare_reduced(view, first, entry->signature->reduced[i]) : 0;
    else if (i) reasons |= first ? compare(view, first) : 0;
    else reasons |= is_dense(view) ? 0 : LAYOUT;
    if (i && first && view->device != entry->device)
        reasons |= !is_per_element && view->device == HOST ? HOST_SCALAR : DEVICE;
    if (i) return reasons;
    entry->count = view->dtype & COMPLEX ? 2 * view->count : view->count;
    entry->device = (short)view->device;
    return entry->signature->needs_schedule ? reasons | keep_shape(plan, entry, view) : reasons;
}

// Fills in the entry and its operands, and appends their spans. Returns the end of the spans.
static Span *check_entry(Plan *plan, Entry *entry, Span *spans) {
    const Signature *signature = entry->signature;
    uint32_t index = (uint32_t)(entry - plan->entries), written = written_by(plan, entry);
    int reasons = signature->error == Py_None ? 0 : UNSUPPORTED, first_reasons = 0;
    View views[2], *first = NULL;
    entry->device = HOST;
    entry->is_taken = entry->is_measured = false;
    entry->gradient_reasons = MISSING;
    for (int i = 0; i < signature->count; i++) {
        Py_ssize_t at = entry->first + i;
        PyObject *tensor = plan->objects[at];
        View *view = views + (i > 0);
        bool is_written = written >> i & 1;
        if (tensor == Py_Ellipsis) continue;  // stands for a tensor that will be made to suit
        int found = inspect(tensor, entry->param, view);
        int wanted = signature->dtypes[i];
        if (!(found & (MISSING | OPAQUE)) && (wanted < 0 ? view->dtype >= FIRST_INTEGER : view->dtype != wanted))
            found |= wanted < 0 ? OPAQUE : MISMATCH;
        if (found & OPAQUE && tensor) {  // without its memory, the object still shows that a tensor is listed twice
            *spans++ = (Span){(uintptr_t)tensor, (uintptr_t)tensor + 1, index, is_written, false};
        } else if (!(found & (MISSING | OPAQUE))) {
            uintptr_t begin = (uintptr_t)(plan->data[at] = view->data);
            plan->dtypes[at] = (unsigned char)view->dtype;
            if (view->bytes) {
                *spans++ = (Span){begin, begin + view->bytes, index, is_written, view->begins_allocation};
                hold_storage(plan->storages[at] = view->storage);
            }
            found |= check_operand(plan, entry, i, view, first);
            if (!i) first = view;
        }
        reasons |= found;
        if (!i) first_reasons = found;
        if (i == signature->gradient) {  // a norm can read it in any order
            int both = found | first_reasons;
            entry->gradient_reasons = (short)(both == LAYOUT && is_dense(view) ? 0 : both);
        }
    }
    entry->reasons = (short)reasons;
    return spans;
}

static void add_to(Selection *selection, Entry *entry) {
    selection->entries[selection->count++] = entry;
    selection->host_count += entry->device == HOST;
    selection->devices |= 1ull << entry->device;
}

// Goes over the host's entries, or over the others. Returns whether there were any of the other kind.
static bool select_entries(Plan *plan, bool on_host) {
    bool has_others = false;
    for (Entry *entry = plan->entries; entry < plan->entries + plan->size; entry++) {
        if ((entry->device == HOST) != on_host) {
            has_others = true;
        } else if (entry->path == KERNEL && plan->allowed_devices >> entry->device & 1) {
            entry->gradient_reasons |= entry->reasons & OVERLAP;
            if (entry->is_refused) entry->reasons |= NO_KERNEL;
            if ((entry->is_taken = !entry->reasons) && entry->signature->calls_on_matrices)
                plan->devices |= 1ull << entry->device;
            else if (entry->is_taken)
                add_to(entry->signature->needs_schedule && !entry->rows ? &plan->scheduled : &plan->mapped, entry);
            plan->flagged_count -= entry->is_taken;
            if (!(entry->is_measured = !entry->gradient_reasons)) continue;
            add_to(&plan->measured, entry);
            plan->gradient_dtypes |= 1 << plan->dtypes[entry->first + entry->signature->gradient];
        } else if (!on_host) {
            entry->reasons |= NO_KERNEL;
        }
    }
    return has_others;
}

int check_plan(Plan *plan) {
    size_t operands = plan->operand_count, size = plan->size;
    Span *spans = allocate(operands, sizeof(Span)), *spans_end = spans;
    if (!spans) return -1;
    if (!(plan->data = calloc((2 * operands + 3 * size) * sizeof(void *) + operands + 1, 1)))
        return free(spans), PyErr_NoMemory(), -1;
    plan->storages = plan->data + operands;
    plan->mapped.entries = (Entry **)(plan->storages + operands);
    plan->scheduled.entries = plan->mapped.entries + size;
    plan->measured.entries = plan->scheduled.entries + size;
    plan->dtypes = (unsigned char *)(plan->measured.entries + size);

    prefetch_ahead(plan->objects, -3 * AHEAD, 0, operands);
    for (Entry *entry = plan->entries; entry < plan->entries + size; entry++) {
        prefetch_ahead(plan->objects, entry->first, entry->first + entry->signature->count, operands);
        Span *first_span = spans_end;
        plan->matrix_count += entry->signature->calls_on_matrices;
        spans_end = check_entry(plan, entry, first_span);
        if (entry->reasons & OPAQUE) spans_end = check_rows(plan, entry, first_span, spans_end);
    }
    int failed = mark_overlaps(spans, spans_end - spans, plan->entries);
    free(spans);
    plan->flagged_count = plan->size;
    if (select_entries(plan, true)) select_entries(plan, false);
    plan->devices |= plan->mapped.devices | plan->scheduled.devices;
    plan->is_on_host = plan->mapped.host_count + plan->scheduled.host_count == plan->size;
    return failed;
}

// Undoes `check_plan`.
void forget_checks(Plan *plan) {
    if (plan->data) release_storages(plan->storages, plan->operand_count);
    free(plan->data);
    forget_rows(plan);
    plan->data = NULL;
    plan->mapped = plan->scheduled = plan->measured = (Selection){0};
    plan->gradient_dtypes = plan->is_on_host = 0;
    plan->devices = plan->flagged_count = plan->matrix_count = 0;
    Py_CLEAR(plan->flagged);
}
