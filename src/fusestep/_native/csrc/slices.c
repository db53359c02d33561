// A plan of one entry whose kernel runs on chosen slices of its tensors: the stored rows of a sparse gradient, say.
#include "native.h"

enum { AHEAD = 4, LINES_AHEAD = 4 };

// A matrix of one row will do, since taking that row out would cost PyTorch longer than many slices take.
static bool is_index_vector(PyObject *tensor, View *view) {
    return !inspect(tensor, view) && view->dtype == CODE_int64 && view->device == HOST && view->dim > 0 &&
           view->sizes[view->dim - 1] == view->count;
}

int start_slices(Plan *plan) {
    Slices *slices = &plan->slices;
    if (plan->size != 1 || !PyList_Check(slices->indices) || Py_SIZE(slices->indices) != plan->operand_count) {
        PyErr_SetString(PyExc_ValueError, "slices need one entry, and indices or None for each operand");
        return -1;
    }
    View view;
    slices->count = is_index_vector(PyList_GetItem(slices->indices, 0), &view) ? view.count : 0;
    slices->offsets = calloc(slices->count * plan->operand_count + 1, sizeof(int64_t));
    return slices->offsets ? 0 : (PyErr_NoMemory(), -1);
}

// Checks and copies an operand's indices, and narrows its view to the first slice. Returns the fallback reasons.
int narrow_to_slice(Plan *plan, int operand, View *view) {
    Slices *slices = &plan->slices;
    if (view->dim == 0 || view->count == 0) return MISMATCH;
    int64_t size = *view->sizes++, stride = *view->strides++;
    view->dim--;
    view->count /= size;
    if (size > 1 && stride < view->count) return LAYOUT;

    PyObject *given = PyList_GetItem(slices->indices, operand);
    View indices;
    if (given == Py_None ? size != slices->count || operand == 0
                         : !is_index_vector(given, &indices) || indices.count != slices->count)
        return MISMATCH;
    for (int64_t k = 0; k < slices->count; k++) {
        int64_t index = k;
        if (given != Py_None)
            memcpy(&index, indices.data + k * indices.strides[indices.dim - 1] * sizeof index, sizeof index);
        if (index < 0 || index >= size) return MISMATCH;
        slices->offsets[k * plan->operand_count + operand] = index * stride * item_size(view->dtype);
    }
    return 0;
}

// Each thread takes the slices whose address in the first operand hashes into its stretch of [0, total). So a slice
// that is chosen twice stays with one thread, which updates it in the order of the indices.
void run_slices(const Plan *plan, ElementStage kernel, const double *uniforms, int64_t begin, int64_t end,
                int64_t total) {
    const Slices *slices = &plan->slices;
    int operands = (int)plan->operand_count, real_size = item_size(plan->dtypes[0] & ~COMPLEX);
    double spread = (double)total / 4294967296.0;
    int64_t pending[AHEAD], queued = 0, done = 0;
    for (int64_t k = 0; k < slices->count || done < queued; k++) {
        if (k < slices->count) {
            const int64_t *offsets = slices->offsets + k * operands;
            int64_t place = (int64_t)((scrambled(offsets[0]) >> 32) * spread);
            if (place < begin || place >= end) continue;
            // Slices lie far apart, so each waits in a short queue while its memory is fetched.
            for (int i = 0; i < operands; i++)
                for (int line = 0; line < LINES_AHEAD; line++)
                    PREFETCH((char *)((uintptr_t)plan->data[i] + offsets[i] + line * CACHE_LINE));
            pending[queued++ % AHEAD] = k;
            if (queued - done < AHEAD) continue;
        }
        const int64_t *offsets = slices->offsets + pending[done++ % AHEAD] * operands;
        char *data[MAX_OPERANDS];
        for (int i = 0; i < operands; i++) data[i] = plan->data[i] + offsets[i];
        kernel(data, uniforms, 0, plan->entries->count, offsets[0] / real_size);
    }
}
