/* A stand-in for libamd_smi.so. Its structures differ by version, so tests/support/gpus.py takes their offsets
 * (AT_<structure>_<field>) from the installed Python package, and adds every call that is not written here. */
#include "state.h"

enum { OK = 0, INVALID = 1, UNSUPPORTED = 2, NO_PERMISSION = 10, IO = 12, NO_DRIVER = 34 };
typedef uintptr_t Handle; /* 1 + the GPU's number */

#define GPU(call)                            \
    int gpu = handle - 1;                    \
    if (lists(gpu, "fail", call)) return IO; \
    if (lists(gpu, "unsupported", call)) return UNSUPPORTED
#define WRITE(call) \
    GPU(call);      \
    if (has(gpu, "no_permission")) return NO_PERMISSION
#define U32(at) *(uint32_t *)(out + (at))
#define U64(at) *(uint64_t *)(out + (at))

int amdsmi_init(uint64_t flags) { return seen("amd", (int[64]){0}) ? OK : NO_DRIVER; }
int amdsmi_shut_down(void) { return OK; }
int amdsmi_get_processor_type(Handle handle, int *out) { return *out = 1, OK; }

int amdsmi_get_socket_handles(uint32_t *count, Handle *out) {
    int gpus[64];
    *count = seen("amd", gpus);
    for (uint32_t i = 0; out && i < *count; i++) out[i] = gpus[i] + 1;
    return OK;
}

int amdsmi_get_processor_handles(Handle socket, uint32_t *count, Handle *out) {
    if (out) *out = socket;
    return *count = 1, OK;
}

int amdsmi_get_gpu_device_bdf(Handle handle, uint64_t *out) {
    GPU("bus");
    return *out = (uint64_t)number(gpu, "bus", gpu + 1) << 8 | (int)number(gpu, "function", 0), OK;
}

int amdsmi_get_gpu_device_uuid(Handle handle, unsigned *size, char *out) {
    GPU("uuid");
    return snprintf(out, *size, "cccccccc-0000-1000-8000-%012d", (int)number(gpu, "bus", gpu + 1) - 1), OK;
}

int amdsmi_get_gpu_asic_info(Handle handle, char *out) {
    GPU("name");
    strcpy(out + AT_asic_info_market_name, text(gpu, "name", "AMD Instinct MI300X"));
    sprintf(out + AT_asic_info_asic_serial, "%016llX", 0xABCDEF0000000000ull + gpu);
    U32(AT_asic_info_device_id) = number(gpu, "device_id", 0x74a1);
    return OK;
}

int amdsmi_get_gpu_driver_info(Handle handle, char *out) { return strcpy(out + AT_driver_info_driver_version, "6.8.5"), OK; }

#ifdef AT_enumeration_info_hip_id
int amdsmi_get_gpu_enumeration_info(Handle handle, char *out) {
    GPU("enumeration");
    return U32(AT_enumeration_info_hip_id) = number(gpu, "hip_id", gpu), OK;
}
#endif

/* `power_key` is current (MI300), average (MI200) or zero (an MI250's second die). */
int amdsmi_get_power_info(Handle handle, char *out) {
    GPU("power");
    Load load = load_of(gpu);
    uint32_t watts = lround(watts_at(load, now_s(), number(gpu, "lag_s", 0.1))), absent = number(gpu, "absent", 65535);
    release(load);
    char key = text(gpu, "power_key", "current")[0];
    U32(AT_power_info_current_socket_power) = key == 'c' ? watts : absent;
    U32(AT_power_info_average_socket_power) = key == 'a' ? watts : key == 'z' ? 0 : absent;
    return OK;
}
int amdsmi_get_power_info_v2(Handle handle, uint32_t sensor, char *out) { return amdsmi_get_power_info(handle, out); }

/* The firmware counts every millisecond of its own clock, and the driver stamps the moment at which it fetched that.
 * A stale read gives a table up to 4 ms old. From amdsmi's cache it has its old stamp, and from the driver's a new one. */
typedef struct { uint64_t count, stamp_ns, firmware_ticks; } Table;

static Table table_of(int gpu) {
    static double fetched[64];
    const double tick_s = 1.00003e-3, jitter_us = 1e6 * number(gpu, "jitter_s", 0);
    if (jitter_us) usleep(drand48() * jitter_us);
    struct timespec boot;
    clock_gettime(CLOCK_BOOTTIME, &boot);
    double now = now_s(), stamp = boot.tv_sec + boot.tv_nsec / 1e9 + number(gpu, "stamp_offset_s", 0);
    fetched[gpu] = fmax(fetched[gpu], now - (drand48() < number(gpu, "stale", 0) ? drand48() * 4e-3 : 0));
    if (drand48() < 0.5) stamp -= now - fetched[gpu];
    double ticks = floor((fetched[gpu] - 1.7e9) / tick_s);
    Table table = {0, stamp * 1e9, ticks * 1e-3 * number(gpu, "firmware_hz", 1e8)};
    if (text(gpu, "power_key", "current")[0] != 'z') table.count = counted_j(gpu, 1.7e9 + ticks * tick_s) / 15.3e-6;
    if (has(gpu, "counter_32_bits")) table.count &= 0xFFFFFFFF;
    if (jitter_us) usleep(drand48() * jitter_us);
    return table;
}

int amdsmi_get_energy_count(Handle handle, uint64_t *count, float *resolution, uint64_t *time) {
    GPU("energy");
    Table table = table_of(gpu);
    *count = table.count;
    *resolution = 15.3f;
    *time = table.stamp_ns;
    return OK;
}

int amdsmi_get_gpu_metrics_info(Handle handle, char *out) {
    GPU("energy");
    if (lists(gpu, "unsupported", "metrics")) return UNSUPPORTED;
    Table table = table_of(gpu);
    U64(AT_gpu_metrics_energy_accumulator) = table.count;
    U64(AT_gpu_metrics_system_clock_counter) = table.stamp_ns;
    U64(AT_gpu_metrics_firmware_timestamp) = table.firmware_ticks;
    return OK;
}

int amdsmi_get_temp_metric(Handle handle, int place, int metric, int64_t *out) {
    GPU("temperature");
    return *out = number(gpu, "temperature", 40), OK;
}

int amdsmi_get_gpu_activity(Handle handle, uint32_t *out) {
    GPU("utilization");
    return out[0] = number(gpu, "utilization", 80), out[1] = 25, out[2] = 65535, OK;
}

int amdsmi_get_gpu_process_list(Handle handle, uint32_t *count, char *out) {
    GPU("processes");
    char *rest = (char *)text(gpu, "pids", "");
    *count = 0;
    for (long pid; (pid = strtol(rest, &rest, 10)); rest += *rest == ',', ++*count)
        U32(PROCESSES_ARE_HANDLES ? 4 * *count : *count * SIZE_proc_info + AT_proc_info_pid) = pid;
    return OK;
}

/* Clocks and caps. */
enum { MEMORY_CLOCK = 4, AUTO = 0, MANUAL = 3 };

int amdsmi_get_clock_info(Handle handle, int type, uint32_t *out) {
    GPU("clock");
    if (type == MEMORY_CLOCK) return out[0] = out[1] = out[2] = 1300, OK;
    out[1] = number(gpu, "locked_min_mhz", 500), out[2] = number(gpu, "locked_max_mhz", 2100);
    return out[0] = number(gpu, "clock_mhz", out[2]), OK;
}

int amdsmi_set_gpu_clk_range(Handle handle, uint64_t least, uint64_t most, int type) {
    WRITE("set_clock");
    if (least > most || least < 500 || most > 2100 || type == MEMORY_CLOCK) return INVALID;
    return store(gpu, "locked_min_mhz", least), store(gpu, "locked_max_mhz", most), store(gpu, "perf_level", MANUAL), OK;
}

int amdsmi_set_gpu_clk_limit(Handle handle, int type, int upper, uint64_t mhz) {
    WRITE("set_clock");
    if (mhz < 500 || mhz > 2100 || type == MEMORY_CLOCK) return INVALID;
    return store(gpu, upper ? "locked_max_mhz" : "locked_min_mhz", mhz), OK;
}

int amdsmi_get_gpu_perf_level(Handle handle, int *out) { GPU("clock"); return *out = number(gpu, "perf_level", AUTO), OK; }

int amdsmi_set_gpu_perf_level(Handle handle, int level) {
    WRITE("set_clock");
    if (level != AUTO) return store(gpu, "perf_level", level), OK;
    return unlink(file_of(gpu, "perf_level")), unlink(file_of(gpu, "locked_min_mhz")), unlink(file_of(gpu, "locked_max_mhz")), OK;
}

int amdsmi_get_power_cap_info(Handle handle, uint32_t sensor, uint64_t *out) {
    GPU("cap");
    return out[0] = number(gpu, "cap_scale", 1e6) * number(gpu, "cap_w", 700), out[1] = out[4] = 700e6, out[3] = 200e6, OK;
}

int amdsmi_set_power_cap(Handle handle, uint32_t sensor, uint64_t microwatts) {
    WRITE("set_cap");
    return microwatts < 200e6 || microwatts > 700e6 ? INVALID : (store(gpu, "cap_w", microwatts / 1e6), OK);
}
