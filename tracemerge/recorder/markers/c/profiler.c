/* Both are found at run time, so the library builds with no vendor's toolkit. */
#define _GNU_SOURCE
#include "profiler.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NVTX 3 has no library. The profiler names its own in a variable, and that fills in the program's tables. */
enum { NVTX_VERSION = 3, CALLBACKS_TABLE = 1, VERSION_TABLE = 3, MODULES = 7, CORE = 1 };
enum { RANGE_START = 5, RANGE_END = 7, RANGE_PUSH = 9, RANGE_POP = 11 };
static const unsigned MODULE_SIZES[MODULES] = {0, 16, 9, 15, 7, 16, 7};
static void *functions[MODULES][16], **places[MODULES][17];

static int module_table(int module, void ****table, unsigned *size) {
    if (module <= 0 || module >= MODULES) return 0;
    for (unsigned id = 1; id < MODULE_SIZES[module]; id++) places[module][id] = &functions[module][id];
    if (table) *table = places[module];
    if (size) *size = MODULE_SIZES[module];
    return 1;
}

static void ignore_version(uint32_t version) {}

static const void *export_table(uint32_t id) {
    static const struct {
        size_t size;
        int (*module_table)(int, void ****, unsigned *);
    } callbacks = {sizeof callbacks, module_table};
    static const struct {
        size_t size;
        uint32_t version, reserved;
        void (*set_tools_version)(uint32_t);
    } version = {sizeof version, NVTX_VERSION, 0, ignore_version};
    return id == CALLBACKS_TABLE ? (const void *)&callbacks : id == VERSION_TABLE ? (const void *)&version : NULL;
}

static Profiler with(void *push, void *pop, void *start, void *stop) {
    return push && pop && start && stop ? (Profiler){1, push, pop, start, stop} : (Profiler){.running = 1};
}

static Profiler nvtx(const char *injection) {
    void *library = dlopen(injection, RTLD_LAZY), **core = functions[CORE];
    int (*initialise)(const void *(*)(uint32_t)) = library ? dlsym(library, "InitializeInjectionNvtx2") : NULL;
    if (!initialise || !initialise(export_table)) return (Profiler){.running = 1};
    return with(core[RANGE_PUSH], core[RANGE_POP], core[RANGE_START], core[RANGE_END]);
}

static Profiler roctx(void) {
    static const char *const names[] = {"librocprofiler-sdk-roctx.so", "libroctx64.so"};
    const char *root = getenv("ROCM_PATH");
    void *library = NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names && !library; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/lib/%s", root ? root : "/opt/rocm", names[i]);
        if (!(library = dlopen(names[i], RTLD_LAZY))) library = dlopen(path, RTLD_LAZY);
    }
    if (!library) return (Profiler){.running = 1};
    return with(dlsym(library, "roctxRangePushA"), dlsym(library, "roctxRangePop"), dlsym(library, "roctxRangeStartA"),
                dlsym(library, "roctxRangeStop"));
}

static int holds(const char *variable, const char *part) {
    const char *value = getenv(variable);
    return value && *value && strstr(value, part);
}

Profiler find_profiler(void) {
    if (holds("NVTX_INJECTION64_PATH", "")) return nvtx(getenv("NVTX_INJECTION64_PATH"));
    if (holds("TRACEMERGE_PROFILER", "rocprof") || holds("ROCP_TOOL_LIBRARIES", "") ||
        holds("LD_PRELOAD", "librocprof"))
        return roctx();
    return (Profiler){.running = holds("TRACEMERGE_PROFILER", "") || holds("NSYS_PROFILING_SESSION_ID", "")};
}
