// A reaction-diffusion solver with nothing of tracemerge in it.  usage: heat [CELLS [STEPS]]
//
//     tracemerge record --kokkos -- ./heat
//     tracemerge merge power.parquet
#include <Kokkos_Core.hpp>
#include <Kokkos_Profiling_ProfileSection.hpp>
#include <cstdio>
#include <cstdlib>

using Field = Kokkos::View<double *>;

// Bound by memory.
void diffuse(Field from, Field to) {
  const int last = from.extent(0) - 1;
  Kokkos::parallel_for("diffuse", last + 1, KOKKOS_LAMBDA(int i) {
    to(i) = 0.5 * from(i) + 0.25 * (from(i ? i - 1 : last) + from(i < last ? i + 1 : 0));
  });
}

// Bound by arithmetic.
void react(Field from, Field to) {
  Kokkos::parallel_for("react", from.extent(0), KOKKOS_LAMBDA(int i) {
    double u = from(i);
    for (int substep = 0; substep < 100; substep++) u += 1e-6 * u * (1 - u);
    to(i) = u;
  });
}

double mean(Field u) {
  double sum = 0;
  Kokkos::parallel_reduce("mean", u.extent(0), KOKKOS_LAMBDA(int i, double &part) { part += u(i); }, sum);
  return sum / u.extent(0);
}

void solve(int cells, int steps) {
  Kokkos::Profiling::pushRegion("setup");
  Field u("u", cells), next("next", cells);
  auto start = Kokkos::create_mirror(u);
  for (int i = 0; i < cells; i++) start(i) = (i * 2654435761u >> 8) / 16777216.0;
  Kokkos::deep_copy(u, start);
  Kokkos::Profiling::popRegion();

  Kokkos::Profiling::pushRegion("solve");
  for (int step = 0; step < steps; step++) {
    diffuse(u, next);
    react(next, u);
  }
  Kokkos::Profiling::popRegion();

  Kokkos::Profiling::ProfilingSection report("report");
  report.start();
  std::printf("mean %.6f after %d steps\n", mean(u), steps);
  report.stop();
}

int main(int argc, char **argv) {
  Kokkos::ScopeGuard kokkos(argc, argv);
  solve(argc > 1 ? std::atoi(argv[1]) : 1 << 27, argc > 2 ? std::atoi(argv[2]) : 1000);
}
