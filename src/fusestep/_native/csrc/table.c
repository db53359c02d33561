// A table checks every tensor of its batches, keeps the rows that a kernel can take, and lists the others.
#include "host.h"

#include <structmember.h>

static int read_long(PyObject *object, PyObject *name, long *value) {
    PyObject *attribute = PyObject_GetAttr(object, name);
    if (attribute) *value = PyLong_AsLong(attribute);
    Py_XDECREF(attribute);
    return PyErr_Occurred() ? -1 : 0;
}

static int read_batch(PyObject *item, Batch *batch, const Batch *previous) {
    if (!PyTuple_Check(item) || PyTuple_Size(item) != 6) return PyErr_BadArgument() - 1;
    batch->graph = PyTuple_GetItem(item, 0);
    batch->numbers = PyTuple_GetItem(item, 1);
    batch->columns = PyTuple_GetItem(item, 2);
    long path = PyLong_AsLong(PyTuple_GetItem(item, 3));
    if (path < 0 || !PyTuple_Check(batch->numbers) || !PyList_Check(batch->columns)) return PyErr_BadArgument() - 1;
    batch->wants_kernel = path == 0;
    batch->row_numbers = PyTuple_GetItem(item, 5) == Py_None ? NULL : PyTuple_GetItem(item, 5);
    if (previous && previous->graph == batch->graph) {
        batch->elements = previous->elements;
        batch->written = previous->written;
        batch->integers = previous->integers;
    } else {
        long elements;
        if (read_long(batch->graph, elements_name, &elements) ||
            read_long(batch->graph, written_name, &batch->written) ||
            read_long(batch->graph, integers_name, &batch->integers))
            return -1;
        batch->elements = (int)elements;
    }
    Py_ssize_t width = PyList_Size(batch->columns);
    bool valid = 0 < batch->elements && batch->elements <= width && width <= MAX_COLUMNS;
    for (Py_ssize_t c = 0; valid && c < width; c++) {
        PyObject *column = PyList_GetItem(batch->columns, c);
        valid = PyList_Check(column) && (c == 0 || PyList_Size(column) == batch->length);
        if (valid) batch->length = PyList_Size(column);
    }
    if (valid && batch->row_numbers) {
        valid = PyList_Check(batch->row_numbers) && PyList_Size(batch->row_numbers) == batch->length;
        for (Py_ssize_t r = 0; valid && r < batch->length; r++)
            valid = PyTuple_Check(PyList_GetItem(batch->row_numbers, r));
    }
    batch->width = (int)width;
    if (!valid) PyErr_Format(PyExc_ValueError, "a batch needs 1 to %d lists of one length", MAX_COLUMNS);
    return valid ? 0 : -1;
}

// Whether the elements fill their span, in any order of dimensions.
static bool is_dense(const View *view) {
    int64_t covered = 1;
    while (covered < view->count) {
        int64_t d = view->dim - 1;
        while (d >= 0 && (view->strides[d] != covered || view->sizes[d] == 1)) d--;
        if (d < 0) return false;
        covered *= view->sizes[d];
    }
    return true;
}

// The obstacles to walking two tensors' memory side by side.
static int compare(const View *view, const View *first) {
    if (view->dim != first->dim || (view->format ^ first->format) & COMPLEX) return MISMATCH;
    int obstacles = 0;
    for (int64_t d = 0; d < view->dim; d++) {
        if (view->sizes[d] != first->sizes[d]) return MISMATCH;
        if (view->strides[d] != first->strides[d] && view->sizes[d] != 1 && view->count) obstacles = LAYOUT;
    }
    return obstacles;
}

// Fills `row` and appends its tensors' spans. Returns the end of the spans.
static Span *survey_row(Table *table, PyObject *block[][BLOCK], Row *row, Span *spans) {
    const Batch *batch = table->batches + row->batch;
    uint32_t number = (uint32_t)(row - table->rows);
    View first, other, *view = &first;
    for (int c = 0; c < batch->width; c++) {
        PyObject *tensor = block[c][row->index % BLOCK];
        bool written = batch->written >> c & 1;
        int obstacles = inspect(tensor, view);
        row->obstacles |= obstacles;
        // Without its memory, the object itself still shows that a tensor is listed twice.
        if (obstacles & OPAQUE) *spans++ = (Span){(uintptr_t)tensor, (uintptr_t)tensor + 1, number, written, false};
        if (obstacles & (MISSING | OPAQUE)) continue;
        uintptr_t begin = (uintptr_t)view->data;
        if (view->bytes) *spans++ = (Span){begin, begin + view->bytes, number, written, view->begins_block};
        if (view != &first && view->device != row->device) row->obstacles |= DEVICE;
        if ((view->format == INT16) != (batch->integers >> c & 1)) row->obstacles |= MISMATCH;
        row->data[c] = view->data;
        row->data[batch->width + c] = (char *)view->version;
        row->formats |= (uint64_t)view->format << FORMAT_BITS * c;
        if (table->slices.offsets && c < batch->elements && !obstacles)
            row->obstacles |= narrow_to_slice(&table->slices, c, view);
        if (c >= batch->elements) {
            if (view->count != 1 || view->format > FLOAT64) row->obstacles |= MISMATCH;
        } else if (view != &first) {
            row->obstacles |= compare(view, &first);
        } else {
            if (!is_dense(view)) row->obstacles |= LAYOUT;
            row->count = view->format & COMPLEX ? 2 * view->count : view->count;
            row->device = view->device;
            view = &other;
        }
    }
    return spans;
}

// Moves the rows that no kernel takes to `leftovers`, and those on GPUs to `gpu_rows`.
static int sift(Table *table, unsigned long long allowed_devices) {
    Py_ssize_t kept = 0;
    for (Py_ssize_t r = 0; r < table->row_count; r++) {
        Row row = table->rows[r];
        if (allowed_devices >> row.device & 1 && !row.obstacles && table->batches[row.batch].wants_kernel) {
            if (row.device == HOST) table->rows[kept++] = row;
            else if (table->gpu_rows || (table->gpu_rows = allocate(table->row_count, sizeof row)))
                table->gpu_rows[table->gpu_count++] = row;
            else return -1;
            table->devices |= 1ull << row.device;
            for (int c = 0; c < table->elements; c++) table->formats[c] |= 1 << format_at(&row, c);
            continue;
        }
        if (row.device != HOST && !row.obstacles) row.obstacles = INDIRECT;
        PyObject *leftover = Py_BuildValue("ini", row.batch, row.index, row.obstacles);
        int failed = !leftover || PyList_Append(table->leftovers, leftover);
        Py_XDECREF(leftover);
        if (failed) return -1;
    }
    table->kernel_rows = kept + table->gpu_count;
    table->is_all_on_host = kept && kept == table->row_count;
    table->row_count = kept;
    return 0;
}

static int survey(Table *table, PyObject *picks) {
    Py_ssize_t batch_count = PyList_Size(table->batch_list), row_count = 0, tensor_count = 0;
    if (!(table->batches = allocate(batch_count, sizeof(Batch)))) return -1;
    for (Py_ssize_t b = 0; b < batch_count; b++) {
        Batch *batch = table->batches + b;
        if (read_batch(PyList_GetItem(table->batch_list, b), batch, b ? batch - 1 : NULL)) return -1;
        if (batch->elements < table->elements) table->elements = batch->elements;
        row_count += batch->length;
        tensor_count += batch->length * batch->width;
    }
    if (picks != Py_None) {
        if (batch_count != 1 || !PyList_Check(picks)) return PyErr_BadArgument() - 1;
        if (read_picks(&table->slices, picks, table->batches)) return -1;
    }
    Span *spans;
    if (!(table->rows = allocate(row_count, sizeof(Row))) ||
        !(table->pointers = allocate(2 * tensor_count, sizeof(char *))) ||
        !(spans = allocate(tensor_count, sizeof(Span))))
        return -1;

    Span *spans_end = spans;
    char **data = table->pointers;
    for (int b = 0; b < batch_count; b++) {
        const Batch *batch = table->batches + b;
        PyObject *block[MAX_COLUMNS][BLOCK];
        for (Py_ssize_t index = 0; index < batch->length; index++, data += 2 * batch->width) {
            for (int c = 0; index % BLOCK == 0 && c < batch->width; c++) {
                int count = read_block(PyList_GetItem(batch->columns, c), index, block[c]);
                if (count >= FEWEST_PREFETCHED) prefetch_views(block[c], count);
            }
            Row *row = table->rows + table->row_count++;
            PyObject *numbers = batch->row_numbers ? PyList_GetItem(batch->row_numbers, index) : batch->numbers;
            *row = (Row){.data = data, .numbers = numbers, .index = index, .batch = b};
            spans_end = survey_row(table, block, row, spans_end);
        }
    }
    int failed = mark_overlaps(spans, spans_end - spans, table->rows);
    free(spans);
    return failed;
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *batches, *picks;
    unsigned long long allowed_devices;
    if (!PyArg_ParseTuple(args, "O!KO", &PyList_Type, &batches, &allowed_devices, &picks)) return NULL;
    Table *table = (Table *)PyType_GenericAlloc(type, 0);
    if (!table) return NULL;
    table->batch_list = Py_NewRef(batches);
    table->elements = MAX_COLUMNS;
    if (!(table->leftovers = PyList_New(0)) || survey(table, picks) || sift(table, allowed_devices)) Py_CLEAR(table);
    return (PyObject *)table;
}

static void table_dealloc(PyObject *self) {
    Table *table = (Table *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    free(table->batches);
    free(table->rows);
    free(table->gpu_rows);
    free(table->pointers);
    free(table->slices.offsets);
    Py_XDECREF(table->batch_list);
    Py_XDECREF(table->leftovers);
    PyObject_Free(self);
    Py_DECREF(type);
}

int check_column(const Table *table, long column) {
    if (0 <= column && column < table->elements) return 0;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_IndexError, "column %ld is not per element in every batch", column);
    return -1;
}

// A kernel writes behind autograd's back. PyTorch's own function for this takes longer than a small tensor's update.
void bump_versions(const Table *table, const Row *rows, Py_ssize_t count, int device) {
    for (const Row *row = rows; row < rows + count; row++) {
        const Batch *batch = table->batches + row->batch;
        for (int c = 0; row->device == device && c < batch->elements; c++) {
            volatile uint32_t *version = (uint32_t *)row->data[batch->width + c];
            if (batch->written >> c & 1 && version) ++*version;  // a race could lose a count, but not the change
        }
    }
}

static PyObject *table_formats(PyObject *self, PyObject *argument) {
    const Table *table = (Table *)self;
    long column = PyLong_AsLong(argument);
    return check_column(table, column) ? NULL : PyLong_FromLong(table->formats[column]);
}

static PyMemberDef members[] = {
    {"batches", T_OBJECT_EX, offsetof(Table, batch_list), READONLY, NULL},
    {"leftovers", T_OBJECT_EX, offsetof(Table, leftovers), READONLY, NULL},
    {"kernel_rows", T_PYSSIZET, offsetof(Table, kernel_rows), READONLY, NULL},
    {"devices", T_ULONGLONG, offsetof(Table, devices), READONLY, NULL},
    {"is_all_on_host", T_BOOL, offsetof(Table, is_all_on_host), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef methods[] = {
    {"formats", table_formats, METH_O, NULL},
    {"map", table_map, METH_VARARGS, NULL},
    {"reduce", table_reduce, METH_VARARGS, NULL},
    {"pack", table_pack, METH_VARARGS, NULL},
    {"pack_column", table_pack_column, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, table_new}, {Py_tp_dealloc, table_dealloc}, {Py_tp_members, members}, {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec table_spec = {"fusestep._native._C.Table", sizeof(Table), 0, Py_TPFLAGS_DEFAULT, slots};
