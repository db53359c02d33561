// A program, as _backends/llvm/stages.py lays it out for one shape. Temporaries are float64, in a workspace.
#pragma once
#include "native.h"

// How a stage gets at one of its operands.
typedef struct {
    int kind, dims;
    int64_t at;           // in the workspace; for a total, which one
    int64_t size, parts;  // a reduction's values, and how many chunks each keep their own until they are joined
    double constant;
    int64_t sizes[MAX_DIMS], strides[MAX_DIMS];  // of the stage's elements, innermost first; and in the temporary
} Access;

typedef struct {
    ScalarStage scalar_stage;
    ElementStage element_stage;
    int64_t count, chunk;  // a thread takes whole chunks, so that the thread count cannot change a sum
    int64_t results;       // where in the workspace the scalar stage leaves them
    uint64_t scalar_outputs;  // a bit for each operand
    int is_wide, access_count;
    Access accesses[];  // for the operands that follow the entry's own
} Stage;

typedef struct {
    int64_t workspace, stage_count;  // its stages follow
} Program;

// tiles.c
void move_tile(const Access *access, bool is_wide, void *tile, double *values, int64_t begin, int64_t count);
void start_reduction(const Access *access, double *values);
void join_parts(const Access *access, double *values);
