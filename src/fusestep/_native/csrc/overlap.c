// Finds entries that share memory, in time linear in their number.
#include "native.h"

enum { RADIX = 256 };

// Returns whichever of the two arrays holds the result.
static Span *radix_sort(Span *spans, Span *spare, size_t count) {
    uintptr_t varying = 0;
    for (size_t i = 0; i < count; i++) varying |= spans[i].begin ^ spans[0].begin;
    for (unsigned shift = 0; shift < 8 * sizeof varying;) {
        if (!(varying >> shift & 1)) {
            shift++;
            continue;
        }
        uint32_t places[RADIX] = {0}, place = 0;
        for (size_t i = 0; i < count; i++) places[(spans[i].begin >> shift) % RADIX]++;
        for (int digit = 0; digit < RADIX; digit++) {
            uint32_t size = places[digit];
            places[digit] = place;
            place += size;
        }
        for (size_t i = 0; i < count; i++) spare[places[(spans[i].begin >> shift) % RADIX]++] = spans[i];
        Span *sorted = spare;
        spare = spans;
        spans = sorted;
        shift += 8;
    }
    return spans;
}

// The usual case needs no sorting: tensors that each begin another allocation share nothing.
static bool begin_distinct_allocations(const Span *spans, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!spans[i].begins_allocation) return false;
    int bits = 4;
    while ((size_t)1 << bits < 4 * count) bits++;
    size_t mask = ((size_t)1 << bits) - 1;
    uint32_t *seen = calloc(mask + 1, sizeof *seen);  // a hash set of spans, counted from 1
    bool are_distinct = seen;
    for (size_t i = 0; are_distinct && i < count; i++) {
        size_t slot = scrambled(spans[i].begin) >> (64 - bits);
        while (seen[slot] && spans[seen[slot] - 1].begin != spans[i].begin) slot = (slot + 1) & mask;
        are_distinct = !seen[slot];
        seen[slot] = (uint32_t)i + 1;
    }
    free(seen);
    return are_distinct;
}

// Marks every entry in a run of intersecting spans of which one is written. Returns -1 on an error.
int mark_overlaps(Span *spans, size_t count, Entry *entries) {
    if (begin_distinct_allocations(spans, count)) return 0;
    Span *spare = allocate(count, sizeof *spare);
    if (!spare) return -1;
    spans = radix_sort(spans, spare, count);
    for (size_t first = 0, after; first < count; first = after) {
        uintptr_t end = spans[first].end;
        bool written = spans[first].written;
        for (after = first + 1; after < count && spans[after].begin < end; after++) {
            if (spans[after].end > end) end = spans[after].end;
            written |= spans[after].written;
        }
        if (written && after - first > 1)
            for (size_t i = first; i < after; i++) entries[spans[i].entry].reasons |= OVERLAP;
    }
    free(spare);
    return 0;
}
