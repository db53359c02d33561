// Is linked with one module of kernels, and calls them for check_aarch64.py. Each request on stdin is a Request and then,
// for each buffer, a Span and its bytes. The reply is each buffer's bytes after the call.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void prologue(char *, char *, char *);
void element_loop(char **, char *, int64_t, int64_t, int64_t);

enum { PROLOGUE, ELEMENT_LOOP };
enum { MAX_BUFFERS = 64 };

typedef struct {
    int64_t function, buffer_count, integers[3];
} Request;

typedef struct {
    int64_t offset, size;  // of the bytes that the kernel may touch, from the pointer that it is given
} Span;

int main(void) {
    for (Request request; fread(&request, sizeof request, 1, stdin);) {
        char *buffers[MAX_BUFFERS], *pointers[MAX_BUFFERS];
        Span spans[MAX_BUFFERS];
        if (request.buffer_count > MAX_BUFFERS) return 1;
        for (int i = 0; i < request.buffer_count; i++) {
            if (!fread(spans + i, sizeof(Span), 1, stdin) || !(buffers[i] = malloc(spans[i].size + 1))) return 1;
            if (fread(buffers[i], 1, spans[i].size, stdin) != (size_t)spans[i].size) return 1;
            pointers[i] = (char *)((uintptr_t)buffers[i] - spans[i].offset);
        }

        const int64_t *n = request.integers;
        switch (request.function) {
            case PROLOGUE: prologue(pointers[0], pointers[1], pointers[2]); break;
            case ELEMENT_LOOP: element_loop(pointers + 1, pointers[0], n[0], n[1], n[2]); break;
        }

        for (int i = 0; i < request.buffer_count; i++) {
            fwrite(buffers[i], 1, spans[i].size, stdout);
            free(buffers[i]);
        }
        fflush(stdout);
    }
    return 0;
}
