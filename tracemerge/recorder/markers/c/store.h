/* One process's marker files, in the layout that model/marks.py reads. */
#include <stddef.h>
#include <stdint.h>

#define PUBLIC __attribute__((visibility("default")))

enum { REGION = 1, KERNEL, LAUNCH, OTHER };
enum { UNSTATED, FENCED, UNFENCED };

typedef struct {
    uint8_t role, fence, backend, device; /* the last two count from 1 */
} Kind;

typedef struct {
    int64_t start_ns, end_ns;
    uint32_t tid, name;
    Kind kind;
    int32_t pid; /* so that a forked child leaves its parent's spans alone */
} Span;

/* NULL if no recorder runs or nothing more can be stored. A span stays valid for the life of the process. */
Span *span_open(const char *name, size_t length, Kind kind);
void span_close(Span *span);
int span_is_ours(const Span *span);

/* Each thread's open regions. Kokkos's are kept apart, so that they may overlap the program's own. */
enum { OWN_STACK, KOKKOS_STACK, STACKS };
void region_push(int stack, const char *name, size_t length, uint8_t fence);
void region_pop(int stack);
