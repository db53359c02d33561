// Writes one device's rows as the words that its kernels read. _backends/gpu/table.py has the same layout.
#include "host.h"

enum { FIRST_BLOCK, COUNT, FORMATS, NUMBERS, POINTERS };  // the words of a row

typedef struct {
    int64_t kind, payload;  // kind 0 holds a float64 itself; the others hold an address
} Number;

// The rows that share a kernel.
typedef struct {
    PyObject *graph;
    uint64_t formats;
    Py_ssize_t rows, stride;
    int64_t blocks, *next;
} Launch;

static void put_row(Launch *launch, const Row *row, int first_column, int64_t numbers, int64_t block) {
    int64_t *words = launch->next;
    words[FIRST_BLOCK] = launch->blocks;
    words[COUNT] = row->count;
    words[FORMATS] = (int64_t)(row->formats >> FORMAT_BITS * first_column);
    words[NUMBERS] = numbers;
    for (int c = 0; c < launch->stride - POINTERS; c++) words[POINTERS + c] = (int64_t)row->data[first_column + c];
    launch->next += launch->stride;
    launch->blocks += row->count ? (row->count - 1) / block + 1 : 1;  // never 0, which shortens a kernel's search
}

static PyObject *new_words(Launch *launch) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, launch->rows * launch->stride * sizeof(int64_t));
    if (bytes) launch->next = (int64_t *)PyBytes_AsString(bytes);
    return bytes;
}

static int put_numbers(PyObject *tuple, PyObject *locate, Number *numbers) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        long long kind = 0, payload;
        if (PyFloat_Check(item) || PyLong_Check(item)) {
            double value = PyFloat_AsDouble(item);
            memcpy(&payload, &value, sizeof payload);
        } else {
            PyObject *found = PyObject_CallFunctionObjArgs(locate, item, NULL);
            if (found) PyArg_ParseTuple(found, "LL", &kind, &payload);
            Py_XDECREF(found);
        }
        if (PyErr_Occurred()) return -1;
        numbers[i] = (Number){kind, payload};
    }
    return 0;
}

// Each run of rows with the same numbers gets the shared ones and then its own. `starts` says where, for each row.
static PyObject *pack_numbers(const Table *table, int device, PyObject *shared, PyObject *locate, int64_t *starts) {
    const Row *rows = table->gpu_rows, *previous = NULL;
    Py_ssize_t shared_count = PyTuple_Size(shared), total = 0;
    for (Py_ssize_t r = 0; r < table->gpu_count; r++) {
        if (rows[r].device != device) continue;
        bool is_same = previous && previous->batch == rows[r].batch && previous->numbers == rows[r].numbers;
        starts[r] = is_same ? starts[previous - rows] : total;
        if (!is_same) total += shared_count + PyTuple_Size(rows[r].numbers);
        previous = rows + r;
    }
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, total * sizeof(Number));
    int64_t done = -1;
    for (Py_ssize_t r = 0; bytes && r < table->gpu_count; r++) {
        if (rows[r].device != device || starts[r] == done) continue;
        Number *first = (Number *)PyBytes_AsString(bytes), *own = first + (done = starts[r]);
        if (own != first) memcpy(own, first, shared_count * sizeof(Number));
        if ((own == first && put_numbers(shared, locate, own)) ||
            put_numbers(rows[r].numbers, locate, own + shared_count))
            Py_CLEAR(bytes);
    }
    return bytes;
}

static Launch *launch_of(const Table *table, const Row *row, Launch *launches, Py_ssize_t *count) {
    const Batch *batch = table->batches + row->batch;
    uint64_t formats = element_formats(row, batch) & ~(UINT64_MAX / 15 * COMPLEX);  // kernels see real numbers
    for (Launch *launch = launches + *count; launch-- > launches;)
        if (launch->graph == batch->graph && launch->formats == formats) return launch;
    launches[*count] = (Launch){.graph = batch->graph, .formats = formats, .stride = POINTERS + batch->width};
    return launches + (*count)++;
}

static PyObject *pack_rows(const Table *table, int device, int64_t block, const int64_t *starts) {
    const Row *rows = table->gpu_rows, *end = rows + table->gpu_count;
    Py_ssize_t count = 0;
    Launch *launches = allocate(table->gpu_count, sizeof(Launch));
    if (!launches) return NULL;
    for (const Row *row = rows; row < end; row++)
        if (row->device == device) launch_of(table, row, launches, &count)->rows++;
    PyObject *result = PyList_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *words = new_words(launches + i);
        if (!words || PyList_SetItem(result, i, words)) Py_CLEAR(result);
    }
    for (const Row *row = rows; result && row < end; row++)
        if (row->device == device)
            put_row(launch_of(table, row, launches, &count), row, 0, 2 * starts[row - rows], block);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        const Launch *launch = launches + i;
        PyObject *entry = Py_BuildValue("OK(OnL)", launch->graph, (unsigned long long)launch->formats,
                                        PyList_GetItem(result, i), launch->rows, (long long)launch->blocks);
        if (!entry || PyList_SetItem(result, i, entry)) Py_CLEAR(result);
    }
    free(launches);
    return result;
}

static int check_block(Py_ssize_t block) {
    if (block <= 0) PyErr_SetString(PyExc_ValueError, "a block needs at least one element");
    return block <= 0;
}

PyObject *table_pack(PyObject *self, PyObject *args) {
    const Table *table = (Table *)self;
    PyObject *shared, *locate, *numbers = NULL, *launches = NULL, *result = NULL;
    int device;
    Py_ssize_t block;
    if (!PyArg_ParseTuple(args, "inO!O", &device, &block, &PyTuple_Type, &shared, &locate) || check_block(block))
        return NULL;
    int64_t *starts = allocate(table->gpu_count, sizeof *starts);
    if (starts && (numbers = pack_numbers(table, device, shared, locate, starts)) &&
        (launches = pack_rows(table, device, block, starts)))
        result = PyTuple_Pack(2, launches, numbers);
    if (result) bump_versions(table, table->gpu_rows, table->gpu_count, device);
    free(starts);
    Py_XDECREF(numbers);
    Py_XDECREF(launches);
    return result;
}

PyObject *table_pack_column(PyObject *self, PyObject *args) {
    const Table *table = (Table *)self;
    const Row *rows = table->gpu_rows, *end = rows + table->gpu_count;
    int device, column;
    Py_ssize_t block;
    if (!PyArg_ParseTuple(args, "ini", &device, &block, &column) || check_block(block) || check_column(table, column))
        return NULL;
    Launch launch = {.stride = POINTERS + 1};
    for (const Row *row = rows; row < end; row++) launch.rows += row->device == device;
    PyObject *words = new_words(&launch);
    if (!words) return NULL;
    for (const Row *row = rows; row < end; row++)
        if (row->device == device) put_row(&launch, row, column, 0, block);
    return Py_BuildValue("NnL", words, launch.rows, (long long)launch.blocks);
}
