// Programs that replay must not harm. Each checks its own results, and exits with 1 if they are wrong.
// usage: hazards MODE SECONDS, with the modes that `main` lists
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cub/device/device_radix_sort.cuh>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

using Count = unsigned long long;
static std::chrono::steady_clock::time_point end;
static const cudaStream_t OWN = cudaStreamPerThread;

static bool going() { return std::chrono::steady_clock::now() < end; }

// Takes steps until the time is up, and returns their number.
static Count repeat(const std::function<void()> &step, cudaStream_t stream = OWN) {
    Count steps = 0;
    for (; going() && !cudaStreamSynchronize(stream); steps++) step();
    cudaStreamSynchronize(stream);
    return steps;
}

static std::function<void()> as_graph(const std::function<void()> &step) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(OWN, cudaStreamCaptureModeGlobal);
    step();
    cudaStreamEndCapture(OWN, &graph);
    cudaGraphInstantiate(&executable, graph);
    cudaGraphDestroy(graph);
    return [=] { cudaGraphLaunch(executable, OWN); };
}

template <class T>
static T *on_gpu(size_t count) {
    T *memory = nullptr;
    cudaMalloc(&memory, count * sizeof(T));
    return memory;
}

template <class T>
static T fetch(const T &symbol) {
    T value;
    cudaMemcpyFromSymbol(&value, symbol, sizeof value);
    return value;
}

__device__ Count *launches; // so that no argument points to it
__device__ Count counted_in_variable, wrong;
__device__ unsigned ready, gave_up;
__device__ float never_written;

__device__ void compute(int rounds) {
    float x = threadIdx.x * 1e-3f;
    for (int i = 0; i < rounds; i++) x = x * x - 1.9f;
    if (x == 12345) never_written = x;
}

__device__ bool is_first_thread() { return !blockIdx.x && !threadIdx.x; }

#define FOR_EACH(i, count) \
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

// Counters in device memory, in a variable and in pinned memory.

__global__ void count(int rounds) {
    compute(rounds);
    if (!is_first_thread()) return;
    atomicAdd(launches, 1);
    atomicAdd(&counted_in_variable, 1);
}

static bool counters(const std::function<Count()> &run) {
    Count *counter, counted;
    cudaMallocAsync(&counter, sizeof *counter, 0);
    cudaMemset(counter, 0, sizeof *counter);
    cudaMemcpyToSymbol(launches, &counter, sizeof counter);
    cudaDeviceSynchronize();
    Count made = run();
    cudaMemcpy(&counted, counter, sizeof counted, cudaMemcpyDeviceToHost);
    printf("%llu launches, %llu counted in memory, %llu in a variable. ", made, counted, fetch(counted_in_variable));
    return counted == made && fetch(counted_in_variable) == made;
}

static Count count_in(int blocks, cudaStream_t stream = OWN) {
    return repeat([=] { count<<<blocks, 256, 0, stream>>>(100000); }, stream);
}

// As a data loader does, a thread writes to pinned memory whatever the GPU is doing.
static bool pinned() {
    volatile Count *memory;
    Count written = 0;
    cudaMallocHost((void **)&memory, 1 << 20);
    *memory = 0;
    std::thread loader([&] {
        for (; going(); written++) *memory = *memory + 1;
    });
    bool right = counters([] { return count_in(264); });
    loader.join();
    return right && *memory == written;
}

static bool threads() {
    return counters([] {
        Count others = 0;
        std::thread other([&] { others = count_in(66); });
        Count own = count_in(264);
        other.join();
        return own + others;
    });
}

static bool graph() {
    return counters([] {
        return 3 * repeat(as_graph([] {
                   for (int blocks : {66, 132, 264}) count<<<blocks, 256, 0, OWN>>>(100000);
               }));
    });
}

#define DRIVER(name) ((decltype(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

// On 16 multiprocessors, where a repeat on the whole GPU would be wrong.
static bool green() {
    CUdevResource all, part, rest;
    CUdevResourceDesc description;
    CUgreenCtx context;
    CUstream stream;
    unsigned parts = 1;
    cudaFree(0);
    if (DRIVER(cuDeviceGetDevResource)(0, &all, CU_DEV_RESOURCE_TYPE_SM) ||
        DRIVER(cuDevSmResourceSplitByCount)(&part, &parts, &all, &rest, 0, 16) ||
        DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1) ||
        DRIVER(cuGreenCtxCreate)(&context, description, 0, CU_GREEN_CTX_DEFAULT_STREAM) ||
        DRIVER(cuGreenCtxStreamCreate)(&stream, context, CU_STREAM_NON_BLOCKING, 0))
        return false;
    return counters([=] { return count_in(264, stream); });
}

// Programmatic dependent launch: each starts at once, waits for the one before, and then works as long as `count`.
__global__ void dependent(int rounds) {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
#endif
    compute(rounds);
}

static bool dependent_launch() {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {132, 256, 0, OWN, &overlap, 1};
    return repeat([&] {
        for (int i = 0; i < 50; i++) cudaLaunchKernelEx(&config, dependent, 100000);
    });
}

// A flag that one kernel sets and the next uses up, so that a repeat waits.

__global__ void producer(int rounds) {
    compute(rounds);
    ready = 1;
}

// After 12 s it gives up for good, so that no GPU is left hung.
__global__ void consumer(int rounds) {
    for (long long start = clock64(); !atomicAdd(&gave_up, 0) && !atomicExch(&ready, 0);)
        if (clock64() - start > 24000000000ll) gave_up = 1;
    compute(rounds);
}

static bool flag() {
    return repeat([] {
        producer<<<528, 256, 0, OWN>>>(100000);
        consumer<<<1, 1, 0, OWN>>>(50000);
    });
}

// Ordinary host memory, as a parameter and inside a structure, where the GPU can use it.

struct View {
    Count *data;
    size_t size;
};

__global__ void counts_on_host(Count *counter) {
    compute(100000);
    if (is_first_thread()) ++*counter;
}

__global__ void counts_in_view(View view) {
    compute(100000);
    if (is_first_thread()) ++*view.data;
}

__global__ void carries_view(View view) { compute(100000 * view.size); }

static bool pageable() {
    int reachable;
    cudaDeviceGetAttribute(&reachable, cudaDevAttrPageableMemoryAccess, 0);
    printf("The GPU %s use ordinary host memory. ", reachable ? "can" : "cannot");
    if (!reachable) return true;
    std::vector<Count> one(1 << 20), other(1 << 20);
    Count made = repeat([&] {
        counts_on_host<<<264, 256, 0, OWN>>>(one.data());
        counts_in_view<<<264, 256, 0, OWN>>>({other.data(), 1});
        carries_view<<<264, 256, 0, OWN>>>({other.data(), 1});
    });
    return one[0] == made && other[0] == made;
}

// Memory with known contents.

__device__ Count scrambled(Count number) {
    number = (number ^ number >> 30) * 0xbf58476d1ce4e5b9;
    number = (number ^ number >> 27) * 0x94d049bb133111eb;
    return number ^ number >> 31;
}

__global__ void fill(Count *words, size_t count, Count seed) { FOR_EACH(i, count) words[i] = scrambled(seed + i); }

__global__ void check_filled(const Count *words, size_t count, Count seed) {
    FOR_EACH(i, count) if (words[i] != scrambled(seed + i)) atomicAdd(&wrong, 1);
}

__global__ void check_sorted(const Count *words, size_t count) {
    FOR_EACH(i, count - 1) if (words[i] >= words[i + 1]) atomicAdd(&wrong, 1);
}

// CUB's sort, whose blocks wait for each other, and large copies and memsets.
static bool sort() {
    size_t count = 1 << 24, bytes = count * sizeof(Count), scratch_bytes = 0;
    Count *keys = on_gpu<Count>(count), *copy = on_gpu<Count>(count), *sorted = on_gpu<Count>(count), *on_host;
    cudaMallocHost(&on_host, bytes / 16);
    cub::DeviceRadixSort::SortKeys(nullptr, scratch_bytes, copy, sorted, count);
    char *scratch = on_gpu<char>(scratch_bytes);
    fill<<<1024, 256, 0, OWN>>>(keys, count, 1);
    repeat([&] {
        cudaMemsetAsync(sorted, 0, bytes, OWN);
        cudaMemcpyAsync(copy, on_host, bytes / 16, cudaMemcpyHostToDevice, OWN);
        cudaMemcpyAsync(copy, keys, bytes, cudaMemcpyDeviceToDevice, OWN);
        cub::DeviceRadixSort::SortKeys(scratch, scratch_bytes, copy, sorted, count, 0, 64, OWN);
        check_sorted<<<1024, 256, 0, OWN>>>(sorted, count);
    });
    return !fetch(wrong);
}

// A GPU that is full but for 3 GB, whose kernels find their memory through a table that no argument points to.

enum : size_t { BLOCK_WORDS = 1 << 27 };
__device__ Count *blocks[256];

__global__ void scatter(int block_count, Count amount) {
    Count place = scrambled(blockIdx.x * blockDim.x + threadIdx.x);
    atomicAdd(blocks[place % block_count] + (place >> 20) % BLOCK_WORDS, amount);
    compute(50000);
}

__global__ void sweep(int block, size_t count, Count amount) { FOR_EACH(i, count) blocks[block][i] += amount; }

__global__ void sweep_too_much(int block_count, Count amount) {
    for (int block = 0; block < block_count; block++) FOR_EACH(i, BLOCK_WORDS / 8) blocks[block][i] += amount;
}

static bool full(bool in_graph) {
    std::vector<Count *> made;
    for (size_t free, all; !cudaMemGetInfo(&free, &all) && free > 4ull << 30 && made.size() < 256;) {
        made.push_back(on_gpu<Count>(BLOCK_WORDS));
        fill<<<1024, 256, 0, OWN>>>(made.back(), BLOCK_WORDS, made.size() << 40);
    }
    cudaMemcpyToSymbol(blocks, made.data(), made.size() * sizeof(Count *));
    cudaDeviceSynchronize();
    auto add = [&](Count amount) {
        scatter<<<32, 128, 0, OWN>>>(made.size(), amount);
        sweep<<<1056, 256, 0, OWN>>>(made.size() / 2, BLOCK_WORDS / 2, amount);
        if (!in_graph) sweep_too_much<<<1056, 256, 0, OWN>>>(std::min<int>(made.size(), 24), amount);
    };
    std::function<void()> step = [&] { add(1); };
    Count steps = repeat(in_graph ? as_graph(step) : step);
    add(-steps);
    for (size_t i = 0; i < made.size(); i++) check_filled<<<1024, 256, 0, OWN>>>(made[i], BLOCK_WORDS, (i + 1) << 40);
    cudaDeviceSynchronize();
    printf("%zu GB, %llu steps, %llu wrong words. ", made.size(), steps, fetch(wrong));
    return !fetch(wrong);
}

int main(int argc, char **argv) {
    std::map<std::string, std::function<bool()>> modes = {
        {"pinned", pinned},
        {"threads", threads},
        {"graph", graph},
        {"green", green},
        {"dependent", dependent_launch},
        {"flag", flag},
        {"pageable", pageable},
        {"sort", sort},
        {"full", [] { return full(false); }},
        {"full-graph", [] { return full(true); }},
    };
    if (argc != 3 || !modes.count(argv[1])) return 2;
    cudaFree(0);
    end = std::chrono::steady_clock::now() + std::chrono::milliseconds(int(1000 * atof(argv[2])));
    bool right = modes[argv[1]]() && !cudaDeviceSynchronize() && !cudaGetLastError();
    puts(right ? "The results are right." : "THE RESULTS ARE WRONG.");
    return !right;
}
