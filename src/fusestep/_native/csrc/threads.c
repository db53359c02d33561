// Borrows PyTorch's threads, for as long as they save time.
//
// A parallel loop ends only when every thread has come to it. If another process, such as a data loader, has one
// thread's core, that takes milliseconds, which is many times the work of a small step. So each size of job has an
// account of the time that threads have saved, and runs on the calling thread for a while when that is overdrawn.
// No result depends on the threads, so this changes no bit.
#include "native.h"

#include <time.h>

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

// Times are in nanoseconds.
enum {
    MOST_CREDIT = 10000000,  // a few of the system's time slices, so that one hiccup costs no threads
    TRIAL_CREDIT = 500000,   // enough to wake sleeping threads, and see how they do once awake
    REST_FACTOR = 32,        // a loss is followed by so many times as much work without threads
    SIZE_CLASSES = 32,       // one for each power of 4
};

// Only a thread that holds the GIL touches an account.
typedef struct {
    int64_t credit;
    int64_t rest;  // of work without threads, until they are tried again
} Account;

static Account accounts[SIZE_CLASSES];
static ParallelFor torch_parallel_for;
static bool may_lack_threads;  // in a process that was forked before fusestep could end OpenMP's threads

void connect_threads(ParallelFor function, bool is_forked) {
    torch_parallel_for = function;
    may_lack_threads = is_forked;
    for (int i = 0; i < SIZE_CLASSES; i++) accounts[i] = (Account){MOST_CREDIT, 0};
}

static int64_t now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static Account *account_for(int64_t elements) {
    Account *account = accounts;
    while (elements >>= 2) account++;
    return account;
}

// Books the time that threads have saved, which may be negative.
static void book(Account *account, int64_t saved) {
    int64_t credit = account->credit + saved, loss = -credit < MOST_CREDIT ? -credit : MOST_CREDIT;
    if (credit >= 0) account->credit = credit < MOST_CREDIT ? credit : MOST_CREDIT;
    else *account = (Account){TRIAL_CREDIT, REST_FACTOR * (loss + TRIAL_CREDIT)};
}

typedef struct {
    Task task;
    void *context;
    uint64_t float_mode;
    int64_t work;  // the time that all threads together have spent in the task
} Call;

// Runs the task in the caller's floating-point mode, so that a result does not depend on the thread that it falls to.
static void run_in_callers_mode(int64_t begin, int64_t end, void *context) {
    Call *call = context;
    uint64_t former = float_mode();
    int64_t start = now();
    if (former != call->float_mode) set_float_mode(call->float_mode);
    call->task(begin, end, call->context);
    if (former != call->float_mode) set_float_mode(former);
    FETCH_ADD(&call->work, now() - start);
}

// Runs `task` over [0, total) on PyTorch's threads, without the GIL if it is long. Returns -1 on an error.
// Only `elements` repay a second thread, not the number of entries. `largest` is the size of the largest tensor, by
// which PyTorch itself would decide to use threads.
int parallel_for(int64_t total, int64_t elements, int64_t largest, Task task, void *context) {
    if (elements <= GRAIN) {
        task(0, total, context);
        return 0;
    }
    Account *account = account_for(elements);
    bool is_alone = account->rest > 0 || (may_lack_threads && largest <= GRAIN);
    Call call = {task, context, float_mode(), 0};
    int64_t elapsed;
    int failed = 0;
    Py_BEGIN_ALLOW_THREADS
    int64_t start = now();
    if (is_alone) task(0, total, context);
    else failed = torch_parallel_for(0, total, GRAIN, run_in_callers_mode, &call);
    elapsed = now() - start;
    Py_END_ALLOW_THREADS
    if (!is_alone) book(account, call.work - elapsed);
    else if (elapsed > 0) account->rest -= elapsed;  // the clock may be set back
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
