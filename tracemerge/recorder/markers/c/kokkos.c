/* The Kokkos Tools connector. Labels go to a profiler if one takes them, and otherwise to the recorder. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "profiler.h"
#include "store.h"

#define WORK_PREFIX "kokkos: " /* tells a kernel's range from a region's; see align/kokkos.py */
#define FIRST_WITH_DEVICES 20211015 /* earlier interfaces name only the backend */

enum { CUDA = 2, HIP = 3, OPENMP_TARGET = 4, SYCL = 7, OPENACC = 8, LONGEST_LABEL = 4096 };

typedef struct {
    char name[64];
} Space;

typedef struct {
    void (*fence)(uint32_t device);
    void (*reserved[31])(void);
} Actions;

typedef struct {
    char *name;
    bool open;
    Span *span;
    uint64_t range;
} Section;

static Profiler profiler;
static bool fencing, knows_devices;
static void (*kokkos_fence)(uint32_t);
static __thread Span *copy;
static __thread unsigned copy_depth;
static pthread_mutex_t sections_lock = PTHREAD_MUTEX_INITIALIZER;
static Section *sections;
static uint32_t section_count;

PUBLIC void kokkosp_init_library(int sequence, uint64_t version, uint32_t count, void *devices) {
    const char *fence = getenv("TRACEMERGE_FENCE"), *folder = getenv("TRACEMERGE_MARKS");
    profiler = find_profiler();
    fencing = !profiler.running && folder && *folder && !(fence && !strcmp(fence, "0"));
    knows_devices = version >= FIRST_WITH_DEVICES;
}

/* Kokkos fences around kernels and regions unless a tool declines, as this one then does. */
PUBLIC void kokkosp_request_tool_settings(uint32_t count, bool *requires_global_fencing) {
    *requires_global_fencing = fencing;
}

PUBLIC void kokkosp_provide_tool_programming_interface(uint32_t count, Actions actions) {
    if (count) kokkos_fence = actions.fence;
}

/* Kokkos never fences for copies and sections by itself. */
static uint8_t fence_now(void) {
    if (!fencing || !kokkos_fence) return UNFENCED;
    kokkos_fence(0);
    return FENCED;
}

static void push_work(const char *label) {
    char text[LONGEST_LABEL];
    snprintf(text, sizeof text, WORK_PREFIX "%s", label);
    profiler.push(text);
}

static void begin_kernel(const char *label, uint32_t place, uint64_t *id) {
    *id = 0;
    if (profiler.push) {
        push_work(label);
        return;
    }
    /* A copy that Kokkos carries out with a kernel is that kernel, not a second row. */
    if (span_is_ours(copy)) copy->kind.role = OTHER;
    unsigned backend = place >> 24, device = place >> 17 & 0x7f;
    bool on_gpu =
        backend == CUDA || backend == HIP || backend == OPENMP_TARGET || backend == SYCL || backend == OPENACC;
    Kind kind = {fencing ? KERNEL : LAUNCH, fencing ? FENCED : UNFENCED, backend + 1, 0};
    if (on_gpu && knows_devices) kind.device = device + 1;
    *id = (uintptr_t)span_open(label, strlen(label), kind);
}

static void end_kernel(uint64_t id) {
    if (profiler.pop)
        profiler.pop();
    else
        span_close((Span *)(uintptr_t)id);
}

#define KERNEL_HOOKS(pattern) \
    PUBLIC void kokkosp_begin_parallel_##pattern(const char *label, uint32_t place, uint64_t *id) { \
        begin_kernel(label, place, id); \
    } \
    PUBLIC void kokkosp_end_parallel_##pattern(uint64_t id) { end_kernel(id); }

KERNEL_HOOKS(for)
KERNEL_HOOKS(reduce)
KERNEL_HOOKS(scan)

PUBLIC void kokkosp_push_profile_region(const char *name) {
    if (profiler.push)
        profiler.push(name);
    else
        region_push(KOKKOS_STACK, name, strlen(name), fencing ? FENCED : UNFENCED);
}

PUBLIC void kokkosp_pop_profile_region(void) {
    if (profiler.pop)
        profiler.pop();
    else
        region_pop(KOKKOS_STACK);
}

PUBLIC void kokkosp_begin_deep_copy(Space to, const char *to_label, const void *target, Space from,
                                    const char *from_label, const void *source, uint64_t bytes) {
    if (copy_depth++) return;
    char label[LONGEST_LABEL];
    snprintf(label, sizeof label, "deep_copy %s [%.64s] to %s [%.64s]", from_label, from.name, to_label, to.name);
    if (profiler.push) {
        push_work(label);
        return;
    }
    uint8_t fence = fence_now();
    copy = span_open(label, strlen(label), (Kind){fence == FENCED ? KERNEL : LAUNCH, fence, 0, 0});
}

PUBLIC void kokkosp_end_deep_copy(void) {
    if (!copy_depth || --copy_depth) return;
    if (profiler.pop) profiler.pop();
    fence_now();
    span_close(copy);
    copy = NULL;
}

/* Sections are regions that may overlap, and may stop on another thread. Their ids count from 1. */
PUBLIC void kokkosp_create_profile_section(const char *name, uint32_t *id) {
    pthread_mutex_lock(&sections_lock);
    uint32_t vacant = 0;
    while (vacant < section_count && sections[vacant].name) vacant++;
    Section *more = vacant == section_count ? realloc(sections, (section_count + 1) * sizeof(Section)) : NULL;
    if (more) {
        sections = more;
        section_count++;
    }
    if (vacant < section_count) sections[vacant] = (Section){.name = strdup(name)};
    *id = vacant < section_count ? vacant + 1 : 0;
    pthread_mutex_unlock(&sections_lock);
}

static void set_section(uint32_t id, bool open, bool destroy) {
    uint8_t fence = destroy ? UNFENCED : fence_now();
    pthread_mutex_lock(&sections_lock);
    Section *section = id && id <= section_count && sections[id - 1].name ? &sections[id - 1] : NULL;
    if (section && section->open != open) {
        section->open = open;
        if (open && profiler.start)
            section->range = profiler.start(section->name);
        else if (open)
            section->span = span_open(section->name, strlen(section->name), (Kind){REGION, fence, 0, 0});
        else if (profiler.stop)
            profiler.stop(section->range);
        else
            span_close(section->span);
    }
    if (section && destroy) {
        free(section->name);
        section->name = NULL;
    }
    pthread_mutex_unlock(&sections_lock);
}

PUBLIC void kokkosp_start_profile_section(uint32_t id) { set_section(id, true, false); }
PUBLIC void kokkosp_stop_profile_section(uint32_t id) { set_section(id, false, false); }
PUBLIC void kokkosp_destroy_profile_section(uint32_t id) { set_section(id, false, true); }
