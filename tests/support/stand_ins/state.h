/* What the stand-in libraries share: GPUs whose state is a folder of small files. tests/support/gpus.py lists them. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static double now_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static const char *file_of(int gpu, const char *name) {
    static __thread char path[4096];
    const char *root = getenv("STAND_IN_GPUS");
    snprintf(path, sizeof path, "%s/%d/%s", root ? root : "/nonexistent", gpu, name);
    return path;
}

static int has(int gpu, const char *name) { return !access(file_of(gpu, name), F_OK); }

static const char *text(int gpu, const char *name, const char *absent) {
    static __thread char line[1024];
    FILE *file = fopen(file_of(gpu, name), "re");
    if (!file) return absent;
    if (!fgets(line, sizeof line, file)) line[0] = 0;
    fclose(file);
    line[strcspn(line, "\n")] = 0;
    return line;
}

static double number(int gpu, const char *name, double absent) {
    const char *found = text(gpu, name, NULL);
    return found ? atof(found) : absent;
}

static void store(int gpu, const char *name, double value) {
    char partial[4200];
    snprintf(partial, sizeof partial, "%s.new", file_of(gpu, name));
    FILE *file = fopen(partial, "we");
    fprintf(file, "%.15g\n", value);
    fclose(file);
    rename(partial, file_of(gpu, name));
}

/* Whether a comma-separated setting lists the word, or "all". */
static int lists(int gpu, const char *name, const char *word) {
    char list[1100], wanted[64];
    snprintf(list, sizeof list, ",%s,", text(gpu, name, ""));
    snprintf(wanted, sizeof wanted, ",%s,", word);
    return strstr(list, wanted) || strstr(list, ",all,");
}

/* The GPUs of one vendor that this process sees. STAND_IN_ONLY hides the others, as a cgroup does. */
static int seen(const char *vendor, int *gpus) {
    int count = 0;
    const char *only = getenv("STAND_IN_ONLY");
    for (int gpu = 0; gpu < 64 && has(gpu, "vendor"); gpu++)
        if (!strcmp(text(gpu, "vendor", ""), vendor) && (!only || atoi(only) == gpu)) gpus[count++] = gpu;
    return count;
}

/* True power is a list of steps: lines of "UNIX_SECONDS WATTS", in order. */
typedef struct { int count; double *from, *watts; } Load;

static Load load_of(int gpu) {
    Load load = {0, NULL, NULL};
    FILE *file = fopen(file_of(gpu, "power"), "re");
    double from, watts;
    char end;
    while (file && fscanf(file, "%lf %lf%c", &from, &watts, &end) == 3) {
        if (load.count % 256 == 0) {
            load.from = realloc(load.from, (load.count + 256) * sizeof(double));
            load.watts = realloc(load.watts, (load.count + 256) * sizeof(double));
        }
        load.from[load.count] = from;
        load.watts[load.count++] = watts;
    }
    if (file) fclose(file);
    return load;
}

static void release(Load load) { free(load.from), free(load.watts); }

/* Through a first-order lag. */
static double watts_at(Load load, double t, double lag_s) {
    double watts = load.count ? load.watts[0] : 0;
    for (int i = 1; i < load.count && load.from[i] <= t; i++)
        watts += (load.watts[i] - load.watts[i - 1]) * (lag_s > 0 ? 1 - exp((load.from[i] - t) / lag_s) : 1);
    return watts;
}

static double joules_until(Load load, double t) {
    double joules = 0;
    for (int i = 0; i < load.count && load.from[i] < t; i++)
        joules += load.watts[i] * ((i + 1 < load.count ? fmin(load.from[i + 1], t) : t) - load.from[i]);
    return joules;
}

static double counted_j(int gpu, double t) {
    Load load = load_of(gpu);
    double joules = joules_until(load, t);
    release(load);
    return number(gpu, "counter_start_j", 1e6) + joules * number(gpu, "counter_gain", 1);
}
