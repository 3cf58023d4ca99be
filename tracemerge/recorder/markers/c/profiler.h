/* The range calls of NVTX or roctx, which have the same shapes. */
#include <stdint.h>

typedef struct {
    int running; /* a profiler runs, even if it takes no ranges */
    /* All NULL, or all set. */
    int (*push)(const char *name);
    int (*pop)(void);
    uint64_t (*start)(const char *name);
    void (*stop)(uint64_t range);
} Profiler;

Profiler find_profiler(void);
