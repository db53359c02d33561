// Borrows PyTorch's threads.
#include "native.h"

// The thread's floating-point mode, where `torch.set_flush_denormal` keeps its flag.
#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
static uint64_t float_mode(void) { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t Py_UNUSED(mode)) {}
#endif

enum {
    GRAIN = 32768,    // elements that make a second thread worth waking, as in PyTorch
    PIECE = 1 << 17,  // elements that a thread takes at once
};

static ParallelFor torch_parallel_for;
static bool may_lack_threads;  // in a process that was forked before fusestep could end OpenMP's threads

void connect_threads(ParallelFor function, bool is_forked) {
    torch_parallel_for = function;
    may_lack_threads = is_forked;
}

typedef struct {
    Task task;
    void *context;
    uint64_t float_mode;
} Call;

// Runs the task in the caller's floating-point mode, so that a result does not depend on the thread that it falls to.
static void run_in_callers_mode(int64_t begin, int64_t end, void *context) {
    const Call *call = context;
    uint64_t own = float_mode();
    if (own != call->float_mode) set_float_mode(call->float_mode);
    call->task(begin, end, call->context);
    if (own != call->float_mode) set_float_mode(own);
}

// Runs `task` over [0, total) on PyTorch's threads, without the GIL if it is long. Returns -1 on an error.
// Only `elements` repay a second thread, not the number of entries. `largest` is the size of the largest tensor, by
// which PyTorch itself would decide to use threads.
int parallel_for(int64_t total, int64_t elements, int64_t largest, Task task, void *context) {
    int64_t grain = may_lack_threads && largest <= GRAIN ? total : GRAIN;
    if (elements <= GRAIN) {
        task(0, total, context);
        return 0;
    }
    int failed;
    Call call = {task, context, float_mode()};
    Py_BEGIN_ALLOW_THREADS
    failed = torch_parallel_for(0, total, grain, run_in_callers_mode, &call);
    Py_END_ALLOW_THREADS
    if (failed) PyErr_SetString(PyExc_RuntimeError, "PyTorch could not run a kernel on its threads");
    return failed ? -1 : 0;
}

typedef struct {
    int64_t next, total;
    Task task;
    void *context;
} Queue;

static void take_pieces(int64_t Py_UNUSED(begin), int64_t Py_UNUSED(end), void *context) {
    Queue *queue = context;
    for (int64_t at; (at = FETCH_ADD(&queue->next, PIECE)) < queue->total;)
        queue->task(at, queue->total - at > PIECE ? at + PIECE : queue->total, queue->context);
}

// The same, but each thread takes the next piece when it is free, so that none waits for a slower one's share.
int parallel_in_pieces(int64_t total, int64_t largest, Task task, void *context) {
    Queue queue = {0, total, task, context};
    return parallel_for(total, total, largest, take_pieces, &queue);
}
