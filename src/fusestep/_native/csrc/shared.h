// What C and Python share. module.c exports these lists, so that Python repeats none of their values.
#pragma once

// Why a kernel cannot take an entry.
#define REASONS(X) \
    X(MISSING, 1)        /* None in place of a tensor */ \
    X(OPAQUE, 2)         /* memory that cannot be seen: a subclass, a sparse or meta tensor, an unknown dtype */ \
    X(INDIRECT, 4)       /* memory that is lazily negated or conjugated */ \
    X(MISMATCH, 8)       /* shapes that differ, real beside complex, a scalar that is not one float */ \
    X(LAYOUT, 16)        /* gaps or repeats, or elements in another order than the first operand's */ \
    X(STORAGE, 32)       /* storage that is freed or too small */ \
    X(OVERLAP, 64)       /* memory shared with another tensor, and one of them is written */ \
    X(DEVICE, 128)       /* tensors on several devices */ \
    X(NO_KERNEL, 4096)   /* on a GPU where no kernel is to run */ \
    X(HOST_SCALAR, 8192) /* a scalar on the host, beside a GPU's tensors */ \
    X(UNSUPPORTED, 256)  /* the signature has an error */

// What the user's flags ask for. An entry that a kernel cannot take has to settle for less.
#define PATHS(X) X(KERNEL, 0) X(FOREACH, 1) X(LOOP, 2) X(DIFFERENTIABLE, 3)

// PyTorch's name, the code and the size of each dtype. A complex one's code is its real one's plus COMPLEX,
// a bit that no other code has.
#define DTYPES(X) \
    X(float32, 0, 4) X(float64, 1, 8) X(float16, 2, 2) X(bfloat16, 3, 2) \
    X(complex64, 4, 8) X(complex128, 5, 16) X(complex32, 6, 4) \
    X(int64, 8, 8) X(int16, 9, 2) X(int32, 10, 4) X(uint8, 11, 1) X(int8, 16, 1)

// How a graph's scalar argument is read from a hyperparameter.
#define READINGS(X) \
    X(NUMBER, 0) X(FLAG, 1) \
    X(NUMBER_OR_NONE, 2)  /* None is read as 0, */ \
    X(IS_NOT_NONE, 3)     /* and a second argument tells the two apart */ \
    X(IS_CHOSEN, 4)       /* whether it is one particular string */ \
    X(AS_IS, 5)           /* its place among the values that the rule has met, of which the default is the first */

// The kinds of stage that `Plan.run` takes.
#define HOST_STAGES(X) X(NORM, 0) X(TERMS, 1) X(COMPILE, 2) X(MAP, 3) X(SWEEPS, 4) X(GROUP_STATE, 5)

// The 64-bit words that describe an entry to a GPU kernel.
#define WORDS(X) \
    X(FIRST_BLOCK, 0)  /* the number of its first block, among all entries' */ \
    X(COUNT, 1)        /* of its elements */ \
    X(DTYPE, 2)        /* for a norm, the real dtype's code; for a map, a bit for each float64 operand */ \
    X(SCALARS, 3)      /* where its scalar arguments begin */ \
    X(POINTERS, 4)     /* one for each operand, from here on */

// How a sweep gets at a temporary. From SCALAR on, that lies in the entry's workspace.
#define ACCESSES(X) \
    X(CONSTANT, 0)     /* reads a number that the shape gives */ \
    X(TOTAL, 1)        /* reads a sum over all entries, */ \
    X(TERM, 2)         /* or writes this entry's term of it */ \
    X(SCALAR, 3)       /* reads one value */ \
    X(READ, 4)         /* reads a value for each row, say */ \
    X(WRITE, 5)        /* writes a value for each of its elements, */ \
    X(SUM, 6)          /* or reduces them */ \
    X(MAXIMUM, 7)

#define LIMITS(X) \
    X(MAX_OPERANDS, 32) X(MAX_SCALARS, 64) \
    X(CACHE_LINE, 64)       /* bytes */ \
    X(MAX_TOTALS, 4)        /* sums over all of a step's entries, in one graph */ \
    X(NORM_PLACE, 4)        /* among a step's statistics */ \
    X(MAX_TEMPORARIES, 24)  /* in one sweep */ \
    X(MAX_DIMS, 8)          /* of a tensor that a kernel reduces */ \
    X(CODE_BLOCK, 256)      /* the most elements that share a value of an operand that has one for each block, */ \
    X(LEAST_BLOCK, 16)      /* and the fewest */ \
    X(LARGE_TENSOR, 4096)  /* from so many elements on, `state_bits` applies */

#define AS_ENUMERATOR(name, value) name = value,
#define AS_DTYPE_CODE(name, code, size) CODE_##name = code,
enum { REASONS(AS_ENUMERATOR) };
enum { PATHS(AS_ENUMERATOR) PATH_COUNT };
enum { READINGS(AS_ENUMERATOR) };
enum { HOST_STAGES(AS_ENUMERATOR) };
enum { WORDS(AS_ENUMERATOR) };
enum { ACCESSES(AS_ENUMERATOR) };
enum { LIMITS(AS_ENUMERATOR) };
enum { DTYPES(AS_DTYPE_CODE) DTYPE_CODES, COMPLEX = CODE_complex64, FIRST_INTEGER = CODE_int64 };
