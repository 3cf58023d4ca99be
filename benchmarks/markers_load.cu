// The corpus's regions_long load, with markers in place of NVTX. markers_accuracy.py builds and runs it.
// usage: load SEED [solo]
// It prints each kernel's device seconds, by CUDA events; with `solo`, also when it began and ended in Unix ns.
#include <cuda_fp16.h>
#include <mma.h>
#include <tracemerge.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <thread>

#define CHECK(call) do { cudaError_t e = (call); if (e) { fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(e)); exit(1); } } while (0)

__global__ void fill(unsigned *p, size_t n) {
  for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += gridDim.x * (size_t)blockDim.x) {
    unsigned h = i * 2654435761u; h ^= h >> 15; h *= 2246822519u; h ^= h >> 13;
    p[i] = (h & 0x83ff83ffu) | 0x38003800u;  // two halves of magnitude 0.5 to 1
  }
}
template <class T> __device__ void logistic(float *out, int n) {
  T x[8];
  for (int j = 0; j < 8; j++) x[j] = T(0.1) + T(1e-4) * threadIdx.x + T(0.07) * j;
  for (int i = 0; i < n; i++)
#pragma unroll
    for (int j = 0; j < 8; j++) x[j] = x[j] * x[j] - T(1.9);
  T s = 0;
  for (int j = 0; j < 8; j++) s += x[j];
  if (s == T(12345)) *out = s;
}
__global__ void fp32_chain(float *out, int n) { logistic<float>(out, n); }
__global__ void fp64_chain(float *out, int n) { logistic<double>(out, n); }
__global__ void int_hash(float *out, int n) {
  unsigned h = threadIdx.x + blockIdx.x * 977u;
  for (int i = 0; i < n; i++) { h ^= h >> 15; h *= 2246822519u; h += i; }
  if (h == 12345u && n < 0) *out = h;
  if (h == 0xdeadbeefu) *out = 1;
}
__global__ void stream_copy(const uint4 *a, uint4 *b, size_t mask, size_t from, size_t n) {
  for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += gridDim.x * (size_t)blockDim.x)
    b[(from + i) & mask] = a[(from + i) & mask];
}
__global__ void tensor_mma(const half *a, float *out, int n) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> fa;
  fragment<matrix_b, 16, 16, 16, half, col_major> fb;
  fragment<accumulator, 16, 16, 16, float> c;
  load_matrix_sync(fa, a + 256 * (threadIdx.x / 32), 16);
  load_matrix_sync(fb, a + 256 * (32 + blockIdx.x), 16);
  fill_fragment(c, 0.f);
  for (int i = 0; i < n; i++) mma_sync(c, fa, fb, c);
  if (c.x[0] == 0.12345f) store_matrix_sync(out, c, 16, mem_row_major);
}
__global__ void latency_wait(long long cycles) {
  for (long long t = clock64(); clock64() - t < cycles;) __nanosleep(500);
}

enum Kind { FP32, FP64, INT, COPY, MMA, WAIT, KINDS };
const std::string NAMES[] = {"fp32_chain", "fp64_chain", "int_hash", "stream_copy", "tensor_mma", "latency_wait"};
const double BLOCKS[] = {4, 3, 2, 8, 1, 0};  // per multiprocessor
const size_t VECTORS = 1ull << 27;
uint4 *src, *dst; float *out; int sms; double work_per_ms[KINDS]; std::mt19937 rng;

void launch(int k, double work) {
  static size_t from = 0;
  int n = std::max(1.0, work), blocks = sms * BLOCKS[k];
  switch (k) {
    case FP32: fp32_chain<<<blocks, 256>>>(out, n); break;
    case FP64: fp64_chain<<<blocks, 256>>>(out, n); break;
    case INT: int_hash<<<blocks, 128>>>(out, n); break;
    case COPY: stream_copy<<<blocks, 256>>>(src, dst, VECTORS - 1, from, n * 1024ull); from += n * 1024ull; break;
    case MMA: tensor_mma<<<blocks, 128>>>((half *)src, out, n); break;
    case WAIT: latency_wait<<<1, 32>>>(n * 100ll); break;
  }
}
void idle(double ms) { std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(ms)); }
double length_ms() { return std::exp(std::uniform_real_distribution<double>(std::log(30), std::log(400))(rng)); }
double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

// Launch, wait, and return the device's milliseconds.
float run(int k, double work, int launches) {
  static cudaEvent_t a, b;
  if (!a) { CHECK(cudaEventCreate(&a)); CHECK(cudaEventCreate(&b)); }
  float ms;
  cudaEventRecord(a);
  for (int i = 0; i < launches; i++) launch(k, work);
  cudaEventRecord(b);
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaEventElapsedTime(&ms, a, b));
  return ms;
}
// A fenced region of 2 ms kernels.
float region(std::string prefix, int k, double ms) {
  tracemerge::Region marked((prefix + NAMES[k]).c_str());
  return run(k, 2 * work_per_ms[k], ms / 2 + .5);
}

int main(int argc, char **argv) {
  rng.seed(argc > 1 ? atoi(argv[1]) : 1);
  CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  CHECK(cudaMalloc(&src, VECTORS * 16)); CHECK(cudaMalloc(&dst, VECTORS * 16)); CHECK(cudaMalloc(&out, 4096));
  fill<<<sms * 8, 256>>>((unsigned *)src, VECTORS * 4);
  for (int k = 0; k < KINDS; k++) {
    double work = 2000;
    for (int i = 0; i < 5; i++) work *= 4 / run(k, work, 1);
    work_per_ms[k] = work / 4;
  }
  idle(300);
  if (argc > 2) {
    for (int k = 0; k < KINDS; k++) {
      double start = now(), ms = region("solo_", k, 1500);
      printf("%s %f %.0f %.0f\n", NAMES[k].c_str(), ms / 1e3, start * 1e9, now() * 1e9);
    }
    return 0;
  }
  double seconds[KINDS] = {};
  for (double end = now() + 20; now() < end; idle(rng() % 2 ? length_ms() : 0))
    for (int i = 0; i < 4; i++) { int k = rng() % KINDS; seconds[k] += region("do_", k, length_ms()) / 1e3; }
  for (int k = 0; k < KINDS; k++) printf("%s %f\n", NAMES[k].c_str(), seconds[k]);
}
