/* The library's own stream and kernels. The kernels are PTX, which the driver compiles for the GPU at hand. */
#include "parity.h"
#include "replay.h"

enum { MOST_CONTEXTS = 16, THREADS = 256, WARPS = THREADS / 32, EVICTING_THREADS = 1024, BLOCKS_PER_JOB = 4 };
_Static_assert(CHUNK_BYTES == 65536 && THREADS == 256, "the kernels below have these built in");

/* clang-format off */

/* Stirs a word into %hash. Each step can be undone, so a change of one word always shows. */
#define STIR(word) \
    "  xor.b64 %hash, %hash, " word ";\n" \
    "  mul.lo.u64 %hash, %hash, 0xff51afd7ed558ccd; shr.u64 %high, %hash, 33; xor.b64 %hash, %hash, %high;\n" \
    "  mul.lo.u64 %hash, %hash, 0xc4ceb9fe1a85ec53; shr.u64 %high, %hash, 33; xor.b64 %hash, %hash, %high;\n"
#define ADD_LANE(distance) \
    "  mov.b64 {%r0, %r1}, %hash;\n" \
    "  shfl.sync.bfly.b32 %r0, %r0, " distance ", 31, 0xffffffff;\n" \
    "  shfl.sync.bfly.b32 %r1, %r1, " distance ", 31, 0xffffffff;\n" \
    "  mov.b64 %high, {%r0, %r1}; add.u64 %hash, %hash, %high;\n"
#define LOAD_EIGHT(second, third, fourth) \
    "  ld.global.v2.u64 {%w0, %w1}, [%at]; ld.global.v2.u64 {%w2, %w3}, [%at+" second "];\n" \
    "  ld.global.v2.u64 {%w4, %w5}, [%at+" third "]; ld.global.v2.u64 {%w6, %w7}, [%at+" fourth "];\n"
#define EACH_OF_EIGHT(X) X("0") X("1") X("2") X("3") X("4") X("5") X("6") X("7")
#define STIR_WORD(n) STIR("%w" n)
#define CLEAR_SUM(n) "  mov.u64 %sum" n ", 0;\n"
#define XOR_WORD(n) "  xor.b64 %sum" n ", %sum" n ", %w" n ";\n"

static const char KERNELS[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"

    /* Reads a buffer that is larger than the L2 cache. */
    ".visible .entry tracemerge_evict(.param .u64 address, .param .u64 bytes) {\n"
    "  .reg .pred %p; .reg .u32 %r<8>; .reg .u64 %at, %end, %step;\n"
    "  ld.param.u64 %at, [address]; ld.param.u64 %end, [bytes]; add.u64 %end, %end, %at;\n"
    "  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mov.u32 %r3, %nctaid.x;\n"
    "  mad.lo.u32 %r0, %r0, %r1, %r2; mad.wide.u32 %at, %r0, 16, %at;\n"
    "  mul.lo.u32 %r3, %r3, %r1; mul.wide.u32 %step, %r3, 16;\n"
    "next: setp.ge.u64 %p, %at, %end; @%p ret;\n"
    "  ld.volatile.global.v4.u32 {%r4, %r5, %r6, %r7}, [%at]; add.u64 %at, %at, %step; bra next;\n"
    "}\n"

    /* sums[i] = a hash of the chunk at chunks[i]. A warp takes a chunk, and adds up the hashes of its lanes. */
    ".visible .entry tracemerge_checksum(.param .u64 chunks, .param .u64 sums, .param .u64 count) {\n"
    "  .reg .pred %p; .reg .u32 %r<2>, %lane; .reg .u64 %chunk, %at, %end, %hash, %high, %w<8>;\n"
    "  mov.u32 %r0, %tid.x; and.b32 %lane, %r0, 31; shr.u32 %r0, %r0, 5; cvt.u64.u32 %chunk, %r0;\n"
    "  mov.u32 %r0, %ctaid.x; mad.wide.u32 %chunk, %r0, 8, %chunk;\n"
    "  ld.param.u64 %end, [count]; setp.ge.u64 %p, %chunk, %end; @%p ret;\n"
    "  ld.param.u64 %at, [chunks]; mad.lo.u64 %at, %chunk, 8, %at; ld.global.u64 %at, [%at];\n"
    "  add.u64 %end, %at, 65536; mad.wide.u32 %at, %lane, 16, %at;\n"
    "  mov.u64 %hash, 0x9e3779b97f4a7c15; cvt.u64.u32 %w0, %lane;\n" STIR("%w0")
    "next:\n" LOAD_EIGHT("512", "1024", "1536") EACH_OF_EIGHT(STIR_WORD)
    "  add.u64 %at, %at, 2048; setp.lt.u64 %p, %at, %end; @%p bra next;\n"
    ADD_LANE("16") ADD_LANE("8") ADD_LANE("4") ADD_LANE("2") ADD_LANE("1")
    "  ld.param.u64 %at, [sums]; mad.lo.u64 %at, %chunk, 8, %at;\n"
    "  setp.eq.u32 %p, %lane, 0; @%p st.global.u64 [%at], %hash; ret;\n"
    "}\n"

    /* Does the jobs of parity.h. A block takes a quarter of one job's chunks. */
    ".visible .entry tracemerge_combine(.param .u64 jobs, .param .u64 width) {\n"
    "  .reg .pred %p; .reg .u32 %r<2>; .reg .u64 %job, %entry, %end, %offset, %at, %w<8>, %sum<8>;\n"
    "  mov.u32 %r0, %ctaid.x; and.b32 %r1, %r0, 3; mul.wide.u32 %offset, %r1, 16384;\n"
    "  mov.u32 %r1, %tid.x; mad.wide.u32 %offset, %r1, 16, %offset;\n"
    "  ld.param.u64 %end, [width]; shl.b64 %end, %end, 3; shr.u32 %r0, %r0, 2; cvt.u64.u32 %at, %r0;\n"
    "  ld.param.u64 %job, [jobs]; mad.lo.u64 %job, %at, %end, %job; add.u64 %end, %end, %job;\n"
    "  mov.u64 %entry, %job;\n" EACH_OF_EIGHT(CLEAR_SUM)
    "next: add.u64 %entry, %entry, 8; setp.ge.u64 %p, %entry, %end; @%p bra done;\n"
    "  ld.global.u64 %at, [%entry]; setp.eq.u64 %p, %at, 0; @%p bra next;\n"
    "  add.u64 %at, %at, %offset;\n" LOAD_EIGHT("4096", "8192", "12288") EACH_OF_EIGHT(XOR_WORD)
    "  bra next;\n"
    "done: ld.global.u64 %at, [%job]; add.u64 %at, %at, %offset;\n"
    "  st.global.v2.u64 [%at], {%sum0, %sum1}; st.global.v2.u64 [%at+4096], {%sum2, %sum3};\n"
    "  st.global.v2.u64 [%at+8192], {%sum4, %sum5}; st.global.v2.u64 [%at+12288], {%sum6, %sum7}; ret;\n"
    "}\n"

    /* Stores each of a list of Words. */
    ".visible .entry tracemerge_reset(.param .u64 words, .param .u64 count) {\n"
    "  .reg .pred %p; .reg .u32 %r<2>; .reg .u64 %number, %word, %at;\n"
    "  mov.u32 %r0, %tid.x; cvt.u64.u32 %number, %r0; mov.u32 %r0, %ctaid.x; mad.wide.u32 %number, %r0, 256, %number;\n"
    "  ld.param.u64 %at, [count]; setp.ge.u64 %p, %number, %at; @%p ret;\n"
    "  ld.param.u64 %word, [words]; mad.lo.u64 %word, %number, 16, %word;\n"
    "  ld.global.u64 %at, [%word]; ld.global.u32 %r1, [%word+8]; st.global.u32 [%at], %r1; ret;\n"
    "}\n";

/* clang-format on */

static Tools known[MOST_CONTEXTS];

void tools_forget(void) { memset(known, 0, sizeof known); }

static bool make_tools(Tools *tools, int device) {
    void *module;
    return !cuDeviceGetAttribute(&tools->cache_bytes, DEVICE_L2_BYTES, device) &&
           !cuDeviceGetAttribute(&tools->multiprocessors, DEVICE_MULTIPROCESSORS, device) &&
           !cuModuleLoadData(&module, KERNELS) && !cuModuleGetFunction(&tools->evict, module, "tracemerge_evict") &&
           !cuModuleGetFunction(&tools->checksum, module, "tracemerge_checksum") &&
           !cuModuleGetFunction(&tools->combine, module, "tracemerge_combine") &&
           !cuModuleGetFunction(&tools->reset, module, "tracemerge_reset") &&
           !cuStreamCreate(&tools->stream, STREAM_NON_BLOCKING);
}

/* The context must be current. NULL if the tools cannot be made. */
const Tools *tools_for(void *context, int device) {
    Tools *unused = NULL;
    for (Tools *tools = known; tools < known + MOST_CONTEXTS; tools++) {
        if (tools->context == context) return tools;
        if (!tools->context) unused = tools;
    }
    if (!unused || !make_tools(unused, device)) return NULL;
    unused->context = context;
    return unused;
}

static int launch(const Tools *tools, void *kernel, unsigned blocks, unsigned threads, void **arguments) {
    LaunchConfig config = {{{blocks, 1, 1}, {threads, 1, 1}, 0}, tools->stream, NULL, 0};
    return blocks ? cuLaunchKernelEx(&config, kernel, arguments, NULL) : 0;
}

int launch_eviction(const Tools *tools, Range buffer) {
    void *arguments[] = {&buffer.address, &buffer.bytes};
    return launch(tools, tools->evict, 2 * tools->multiprocessors, EVICTING_THREADS, arguments);
}

int launch_checksums(const Tools *tools, uint64_t chunks, uint64_t sums, uint64_t count) {
    return launch(tools, tools->checksum, (count + WARPS - 1) / WARPS, THREADS, (void *[]){&chunks, &sums, &count});
}

int launch_combining(const Tools *tools, uint64_t jobs, uint64_t count, uint64_t width) {
    return launch(tools, tools->combine, count * BLOCKS_PER_JOB, THREADS, (void *[]){&jobs, &width});
}

int launch_reset(const Tools *tools, uint64_t words, uint64_t count) {
    return launch(tools, tools->reset, (count + THREADS - 1) / THREADS, THREADS, (void *[]){&words, &count});
}
