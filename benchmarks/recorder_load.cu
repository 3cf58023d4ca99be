// Loads for benchmarks/recorder.py. Each line of input is "launch SECONDS" or "burn SECONDS"; the reply is kernels a second.
#include <chrono>
#include <cstdio>
#include <cstring>

__global__ void nothing() {}

__global__ void burn(float *out) {
    float x[8];
    for (int j = 0; j < 8; j++) x[j] = 0.1f * j + 1e-4f * threadIdx.x;
    for (int i = 0; i < 20000; i++)
        for (int j = 0; j < 8; j++) x[j] = x[j] * x[j] - 1.9f;
    for (int j = 0; j < 8; j++) out[threadIdx.x] += x[j];
}

int main() {
    using clock = std::chrono::steady_clock;
    float *out;
    if (cudaMalloc(&out, 256 * sizeof(float))) return fprintf(stderr, "no GPU\n"), 1;
    char kind[16];
    for (double seconds; scanf("%15s %lf", kind, &seconds) == 2;) {
        bool heavy = !strcmp(kind, "burn");
        long kernels = 0;
        double elapsed = 0;
        for (auto start = clock::now(); elapsed < seconds; elapsed = std::chrono::duration<double>(clock::now() - start).count()) {
            for (int i = 0; i < (heavy ? 4 : 500); i++, kernels++) {
                if (heavy) burn<<<2048, 256>>>(out);
                else nothing<<<1, 1>>>();
            }
            if (cudaDeviceSynchronize()) return 1;
        }
        printf("%f\n", kernels / elapsed);
        fflush(stdout);
    }
}
