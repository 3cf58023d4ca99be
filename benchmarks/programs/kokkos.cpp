// Two Kokkos mini-apps in double precision, as a library for run.py: `hydro` on a grid, and `particles`.
// Build it against a Kokkos with CUDA, and name the library in KOKKOS_PROGRAMS:
//     nvcc_wrapper -O3 -std=c++20 --extended-lambda -arch=sm_90 -shared -fPIC -I$K/include kokkos.cpp \
//         -L$K/lib -lkokkoscore -lcuda -o kokkos.so
#include <Kokkos_Core.hpp>

using Grid = Kokkos::View<double ***>;
using Cells = Kokkos::MDRangePolicy<Kokkos::Rank<3>>;

KOKKOS_INLINE_FUNCTION unsigned scrambled(unsigned n) {
  n = (n ^ n >> 16) * 0x45d9f3bu;
  n = (n ^ n >> 16) * 0x45d9f3bu;
  return n ^ n >> 16;
}

KOKKOS_INLINE_FUNCTION double uniform(unsigned n) { return 1 + scrambled(n) / 4294967311.0; }

struct Hydro {
  static constexpr int n = 320;
  Grid density{"density", n, n, n}, energy{"energy", n, n, n}, pressure{"pressure", n, n, n};
  Grid speed{"speed", n, n, n}, flux{"flux", n, n, n};

  void fill() const {
    Kokkos::parallel_for("fill", Cells({0, 0, 0}, {n, n, n}), KOKKOS_CLASS_LAMBDA(int i, int j, int k) {
      density(i, j, k) = uniform((i * n + j) * n + k);
      energy(i, j, k) = uniform((k * n + j) * n + i + 7);
    });
  }

  void step() const {
    const Cells inner({2, 2, 2}, {n - 2, n - 2, n - 2});
    Kokkos::parallel_for("state", inner, KOKKOS_CLASS_LAMBDA(int i, int j, int k) {
      pressure(i, j, k) = 0.4 * density(i, j, k) * energy(i, j, k);
      speed(i, j, k) = sqrt(1.4 * pressure(i, j, k) / density(i, j, k));
    });
    Kokkos::parallel_for("stencil", inner, KOKKOS_CLASS_LAMBDA(int i, int j, int k) {
      double sum = 0;
      for (int d = -2; d <= 2; d++) sum += pressure(i + d, j, k) + pressure(i, j + d, k) + pressure(i, j, k + d);
      flux(i, j, k) = sum / 15 - pressure(i, j, k);
    });
    Kokkos::parallel_for("riemann", inner, KOKKOS_CLASS_LAMBDA(int i, int j, int k) {
      double left = pressure(i - 1, j, k) + 1, right = pressure(i + 1, j, k) + 1, star = (left + right) / 2;
      for (int round = 0; round < 3; round++) star -= 0.1 * (pow(star / left, 0.143) - pow(right / star, 0.143));
      flux(i, j, k) = star * speed(i, j, k);
    });
    double shortest;
    Kokkos::parallel_reduce("time_step", inner, KOKKOS_CLASS_LAMBDA(int i, int j, int k, double &least) {
      least = fmin(least, 1 / (speed(i, j, k) + fabs(flux(i, j, k))));
    }, Kokkos::Min<double>(shortest));
    Kokkos::parallel_for("advance", n * n * n, KOKKOS_CLASS_LAMBDA(int at) {
      pressure.data()[at] = density.data()[at] + shortest * flux.data()[at] * energy.data()[at];
    });
  }
};

struct Particles {
  static constexpr int count = 4000000, near = 48;
  Kokkos::View<double *[3]> position{"position", count}, force{"force", count}, velocity{"velocity", count};
  Kokkos::View<int *[near]> neighbours{"neighbours", count};

  void fill() const {
    Kokkos::parallel_for("fill", count, KOKKOS_CLASS_LAMBDA(int i) {
      for (int d = 0; d < 3; d++) position(i, d) = uniform(3 * i + d) * 3;
      for (int n = 0; n < near; n++) neighbours(i, n) = (i + 1 + scrambled(i * near + n) % 2000) % count;
    });
  }

  void step() const {
    Kokkos::parallel_for("pairs", count, KOKKOS_CLASS_LAMBDA(int i) {
      double sum[3] = {};
      for (int n = 0; n < near; n++) {
        double apart[3], square = 0.5;
        for (int d = 0; d < 3; d++) {
          apart[d] = position(i, d) - position(neighbours(i, n), d);
          square += apart[d] * apart[d];
        }
        const double sixth = 1 / (square * square * square);
        for (int d = 0; d < 3; d++) sum[d] += apart[d] * sixth * (sixth - 0.5) / square;
      }
      for (int d = 0; d < 3; d++) force(i, d) = sum[d];
    });
    Kokkos::parallel_for("gravity", count / 16, KOKKOS_CLASS_LAMBDA(int i) {
      const double x = position(i, 0), y = position(i, 1);
      double pull = 0;
      for (int j = 0; j < 4096; j++) {
        const double dx = x - position(j, 0), dy = y - position(j, 1), inverse = rsqrt(dx * dx + dy * dy + 0.1);
        pull += dx * inverse * inverse * inverse;
      }
      force(i, 0) = pull;
    });
    for (int round = 0; round < 4; round++) {
      Kokkos::parallel_for("kick", count, KOKKOS_CLASS_LAMBDA(int i) {
        for (int d = 0; d < 3; d++) velocity(i, d) = 0.5 * velocity(i, d) + force(i, d);
      });
    }
  }
};

template <class Program> void step() {
  if (!Kokkos::is_initialized()) Kokkos::initialize();
  static const Program *program = nullptr;
  if (!program) (program = new Program)->fill();
  for (int round = 0; round < 4; round++) program->step();
  Kokkos::fence();
}

extern "C" void hydro() { step<Hydro>(); }
extern "C" void particles() { step<Particles>(); }
