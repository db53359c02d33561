// A table of one row whose kernel runs on chosen slices of its tensors: the stored rows of a sparse gradient, say.
#include "host.h"

enum { AHEAD = 4, LINES_AHEAD = 4 };

// A matrix of one row will do, since taking that row out would cost PyTorch longer than many slices take.
static bool is_vector(PyObject *pick, View *view) {
    return !inspect_indices(pick, view) && view->dim > 0 && view->sizes[view->dim - 1] == view->count;
}

// `picks` has an entry for each per-element column: a vector of indices into its first dimension, or None for all.
int read_picks(Slices *slices, PyObject *picks, const Batch *batch) {
    if (batch->length != 1 || PyList_Size(picks) != batch->elements) {
        PyErr_SetString(PyExc_ValueError, "slices need one row, and a pick for each per-element column");
        return -1;
    }
    View view;
    slices->picks = picks;
    slices->count = is_vector(PyList_GetItem(picks, 0), &view) ? view.count : 0;
    slices->columns = batch->elements;
    return (slices->offsets = allocate(slices->count * slices->columns, sizeof(int64_t))) ? 0 : -1;
}

// Checks and copies a column's indices, and narrows its view to the first slice. Returns the obstacles.
int narrow_to_slice(Slices *slices, int column, View *view) {
    if (view->dim == 0 || view->count == 0) return MISMATCH;
    int64_t size = *view->sizes++, stride = *view->strides++;
    view->dim--;
    view->count /= size;
    if (size > 1 && stride < view->count) return LAYOUT;

    PyObject *pick = PyList_GetItem(slices->picks, column);
    View indices;
    if (pick == Py_None ? size != slices->count || column == 0
                        : !is_vector(pick, &indices) || indices.count != slices->count)
        return MISMATCH;
    for (int64_t k = 0; k < slices->count; k++) {
        int64_t index = k;
        if (pick != Py_None)
            memcpy(&index, indices.data + k * indices.strides[indices.dim - 1] * sizeof index, sizeof index);
        if (index < 0 || index >= size) return MISMATCH;
        slices->offsets[k * slices->columns + column] = index * stride * item_size(view->format);
    }
    return 0;
}

// Each thread takes the slices whose address in the first column hashes into its stretch of [0, total). So a slice
// that is picked twice stays with one thread, which updates it in the order of the picks.
void run_slices(const Slices *slices, const Row *row, ElementStage kernel, const double *scalars, int64_t begin,
                int64_t end, int64_t total) {
    int columns = slices->columns;
    double spread = (double)total / 4294967296.0;
    int64_t pending[AHEAD], queued = 0, done = 0;
    for (int64_t k = 0; k < slices->count || done < queued; k++) {
        if (k < slices->count) {
            const int64_t *offsets = slices->offsets + k * columns;
            int64_t place = (int64_t)((scrambled(offsets[0]) >> 32) * spread);
            if (place < begin || place >= end) continue;
            // Slices lie far apart, so each waits in a short queue while its memory is fetched.
            for (int c = 0; c < columns; c++)
                for (int line = 0; line < LINES_AHEAD; line++)
                    PREFETCH((char *)((uintptr_t)row->data[c] + offsets[c] + line * CACHE_LINE));
            pending[queued++ % AHEAD] = k;
            if (queued - done < AHEAD) continue;
        }
        const int64_t *offsets = slices->offsets + pending[done++ % AHEAD] * columns;
        char *data[MAX_COLUMNS];
        for (int c = 0; c < columns; c++) data[c] = row->data[c] + offsets[c];
        kernel(data, scalars, 0, row->count);
    }
}
