/* Nested regions, for C, C++ and Fortran. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "store.h"
#include "tracemerge.h"

typedef struct {
    Span **spans;
    size_t depth, room; /* levels beyond `room` hold no span */
} Stack;

static __thread Stack stacks[STACKS];
static pthread_key_t thread_end;

static void free_stacks(void *of_thread) {
    for (Stack *stack = of_thread; stack < (Stack *)of_thread + STACKS; stack++) {
        free(stack->spans);
        *stack = (Stack){0};
    }
}

__attribute__((constructor)) static void loaded(void) { pthread_key_create(&thread_end, free_stacks); }

static void make_room(Stack *stack) {
    size_t room = 2 * stack->depth + 32;
    Span **spans = realloc(stack->spans, room * sizeof(Span *));
    if (!spans) return;
    memset(spans + stack->room, 0, (room - stack->room) * sizeof(Span *));
    *stack = (Stack){spans, stack->depth, room};
    pthread_setspecific(thread_end, stacks);
}

void region_push(int which, const char *name, size_t length, uint8_t fence) {
    Stack *stack = &stacks[which];
    Span *span = span_open(name, length, (Kind){REGION, fence, 0, 0});
    if (span && stack->depth >= stack->room) make_room(stack);
    if (stack->depth < stack->room) stack->spans[stack->depth] = span;
    stack->depth++;
}

void region_pop(int which) {
    Stack *stack = &stacks[which];
    if (stack->depth && --stack->depth < stack->room) span_close(stack->spans[stack->depth]);
}

PUBLIC void tracemerge_begin(const char *name) {
    if (!name) name = "(unnamed)";
    region_push(OWN_STACK, name, strlen(name), UNSTATED);
}

PUBLIC void tracemerge_end(void) { region_pop(OWN_STACK); }

/* Fortran compilers append an underscore, and pass a string's length after it. So there is no module to compile. */
PUBLIC void tracemerge_begin_(const char *name, int padded) {
    size_t length = strnlen(name, padded);
    while (length && name[length - 1] == ' ') length--;
    region_push(OWN_STACK, name, length, UNSTATED);
}

PUBLIC void tracemerge_end_(void) { region_pop(OWN_STACK); }
