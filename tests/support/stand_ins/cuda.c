/* A stand-in for libcuda.so.1. Its one kernel makes a stand-in GPU draw 300 W for as long as it is told. */
#include "state.h"

enum { OK = 0, INVALID = 1, NO_DEVICE = 100, BAD_PTX = 218, NOT_FOUND = 500 };
static int current;
static double until;

int cuInit(unsigned flags) { return seen("nvidia", (int[64]){0}) ? OK : NO_DEVICE; }
int cuGetErrorName(int status, const char **out) { return *out = "CUDA_ERROR_STAND_IN", OK; }

int cuDeviceGetByPCIBusId(int *out, const char *id) {
    unsigned bus;
    return sscanf(id, "%*x:%x:", &bus) == 1 ? (*out = bus - 1, OK) : INVALID;
}

int cuDeviceGetAttribute(int *out, int attribute, int device) { return attribute == 16 ? (*out = 132, OK) : INVALID; }
int cuDevicePrimaryCtxRetain(uintptr_t *out, int device) { return *out = device + 1, OK; }
int cuDevicePrimaryCtxRelease(int device) { return OK; }
int cuCtxPushCurrent_v2(uintptr_t context) { return current = context - 1, OK; }
int cuCtxPopCurrent_v2(uintptr_t *out) { return OK; }

int cuModuleLoadData(char **out, const char *ptx) {
    return lists(current, "fail", "compile") ? BAD_PTX : (*out = strdup(ptx), OK);
}

int cuModuleGetFunction(const char **out, const char *module, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    return (*out = strstr(module, entry)) ? OK : NOT_FOUND;
}

int cuLaunchKernel(void *kernel, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, uint64_t **arguments, void **extra) {
    if (!kernel || !blocks || threads > 1024 || *arguments[1]) return INVALID;
    double start = now_s() + number(current, "queue_s", 0);
    until = start + *arguments[0] / 1e9;
    Load load = load_of(current);
    FILE *file = fopen(file_of(current, "power"), "ae");
    fprintf(file, "%.6f 300\n%.6f %g\n", start, until, load.watts[0]);
    return fclose(file), release(load), OK;
}

int cuCtxSynchronize(void) { return usleep(1e6 * fmax(0, until - now_s())), OK; }
