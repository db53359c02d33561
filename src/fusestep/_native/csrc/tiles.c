// Moves values between a tile of a stage's elements and a temporary that has fewer: it repeats them, or reduces them.
#include "stages.h"

#include <math.h>

// The order of every sum is written out, so wider vectors change no bit.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default"), optimize("O3")))
#else
#define VECTORIZED
#endif

enum { LANES = 16 };  // enough independent sums to hide an addition's latency

// Where an element is: its index in each dimension, innermost first, and its value's offset in the temporary.
typedef struct {
    int64_t index[MAX_DIMS], offset;
} Cursor;

static inline Cursor cursor_at(const Access *access, int64_t element) {
    Cursor cursor = {{0}, 0};
    for (int d = 0; element; d++) {
        cursor.index[d] = d == access->dims - 1 ? element : element % access->sizes[d];
        cursor.offset += cursor.index[d] * access->strides[d];
        element = d == access->dims - 1 ? 0 : element / access->sizes[d];
    }
    return cursor;
}

static inline void next_run(const Access *access, Cursor *cursor) {
    cursor->offset -= cursor->index[0] * access->strides[0];
    cursor->index[0] = 0;
    for (int d = 1; d < access->dims; d++) {
        cursor->offset += access->strides[d];
        if (++cursor->index[d] < access->sizes[d]) return;
        cursor->offset -= access->sizes[d] * access->strides[d];
        cursor->index[d] = 0;
    }
}

// Runs BODY for each run of `n` elements `x` along the innermost dimension, whose values `t` are `stride` apart.
#define FOR_EACH_RUN(type, BODY) \
    Cursor cursor = cursor_at(access, begin); \
    const int64_t stride = access->strides[0]; \
    for (int64_t done = 0, n; done < count; done += n, next_run(access, &cursor)) { \
        n = access->sizes[0] - cursor.index[0] < count - done ? access->sizes[0] - cursor.index[0] : count - done; \
        type *restrict x = (type *)tile + done; \
        double *restrict t = values + cursor.offset; \
        BODY \
    }

#define EACH(statement) for (int64_t i = 0; i < n; i++) statement;

#define REPEAT_RUN(type) \
    if (!stride) { type value = (type)*t; EACH(x[i] = value) } \
    else if (stride == 1) EACH(x[i] = (type)t[i]) \
    else EACH(x[i] = (type)t[i * stride])

#define REDUCE_RUN(JOIN, TERM, identity) \
    if (stride == 1) EACH(t[i] = JOIN(t[i], TERM(x[i]))) \
    else if (stride) EACH(t[i * stride] = JOIN(t[i * stride], TERM(x[i]))) \
    else { \
        double total = identity; \
        int64_t i = 0; \
        if (n >= LANES) { \
            double lanes[LANES]; \
            for (int l = 0; l < LANES; l++) lanes[l] = identity; \
            for (; i + LANES <= n; i += LANES) \
                for (int l = 0; l < LANES; l++) lanes[l] = JOIN(lanes[l], TERM(x[i + l])); \
            for (int l = 0; l < 4; l++) lanes[l] = JOIN(JOIN(lanes[l], lanes[l + 4]), JOIN(lanes[l + 8], lanes[l + 12])); \
            total = JOIN(JOIN(lanes[0], lanes[1]), JOIN(lanes[2], lanes[3])); \
        } \
        for (; i < n; i++) total = JOIN(total, TERM(x[i])); \
        *t = JOIN(*t, total); \
    }

static inline double plus(double a, double b) { return a + b; }
static inline double larger(double a, double b) { return a > b || a != a ? a : b; }
static inline double itself(double x) { return x; }
static inline double squared(double x) { return x * x; }

#define DEFINE(name, type, BODY) \
    VECTORIZED static void name##_##type(const Access *access, void *tile, double *values, int64_t begin, int64_t count) \
    { FOR_EACH_RUN(type, BODY) }

#define DEFINE_ALL(type) \
    DEFINE(repeat, type, REPEAT_RUN(type)) \
    DEFINE(store, type, EACH(t[i * stride] = x[i])) \
    DEFINE(sum, type, REDUCE_RUN(plus, itself, 0)) \
    DEFINE(sum_squares, type, REDUCE_RUN(plus, squared, 0)) \
    DEFINE(amax, type, REDUCE_RUN(larger, itself, -INFINITY))
DEFINE_ALL(float)
DEFINE_ALL(double)

void move_tile(const Access *access, bool is_wide, void *tile, double *values, int64_t begin, int64_t count) {
#define MOVE(kind, name) case kind: (is_wide ? name##_double : name##_float)(access, tile, values, begin, count); break;
    switch (access->kind) {
        MOVE(REPEAT, repeat) MOVE(STORE, store) MOVE(SUM, sum) MOVE(SUM_SQUARES, sum_squares) MOVE(AMAX, amax)
    }
}

void start_reduction(const Access *access, double *values) {
    for (int64_t i = 0; i < access->size; i++) values[i] = access->kind == AMAX ? -INFINITY : 0;
}

void join_parts(const Access *access, double *values) {
    for (const double *part = values + access->size; part < values + access->parts * access->size; part += access->size)
        for (int64_t i = 0; i < access->size; i++)
            values[i] = access->kind == AMAX ? larger(values[i], part[i]) : values[i] + part[i];
}
