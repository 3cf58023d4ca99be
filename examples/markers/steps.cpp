// c++ steps.cpp $(tracemerge flags) -o steps && tracemerge record -- ./steps
#include <tracemerge.h>
#include <unistd.h>

int main() {
  tracemerge::Region solve("solve");
  for (int i = 0; i < 3; i++) {
    tracemerge::Region step("step");
    usleep(50000);  // your work, and then a wait for the GPU
  }
}
