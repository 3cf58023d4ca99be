/* Load the user's own driver and CUPTI. */
#include "replay.h"

#include <dlfcn.h>
#include <stdio.h>

#define DEFINE(name, ...) int (*name)(__VA_ARGS__);
DRIVER_CALLS(DEFINE)
CUPTI_CALLS(DEFINE)

static bool look_up(void *library, const char *name, void *call, const char *cause) {
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(call, &address, sizeof address);
    if (address) return true;
    const char *why = dlerror();
    report("unable\t%s\t%s", cause, why ? why : name);
    return false;
}

/* A process can hold only one CUPTI, so one that the program has loaded comes first. */
static void *load_cupti(void) {
    for (int version = 20; version >= 12; version--) {
        char name[32];
        snprintf(name, sizeof name, "libcupti.so.%d", version);
        void *loaded = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
        if (loaded) return loaded;
    }
    return dlopen(setting("CUPTI"), RTLD_NOW);
}

bool nvidia_load(void) {
#define LOOK_UP(name, ...) \
    if (!look_up(library, #name, &name, cause)) return false;
    const char *cause = "driver";
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    DRIVER_CALLS(LOOK_UP)
    cause = "cupti";
    library = load_cupti();
    CUPTI_CALLS(LOOK_UP)
    return true;
}

const char *driver_error(int status) {
    const char *name = NULL;
    return cuGetErrorName(status, &name) || !name ? "an unknown error" : name;
}

const char *cupti_error(int status) {
    const char *name = NULL;
    return cuptiGetResultString(status, &name) || !name ? "an unknown error" : name;
}
