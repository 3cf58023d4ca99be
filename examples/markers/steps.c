/* cc steps.c $(tracemerge flags) -o steps && tracemerge record -- ./steps */
#include <tracemerge.h>
#include <unistd.h>

int main(void) {
  tracemerge_begin("solve");
  for (int step = 0; step < 3; step++) {
    tracemerge_begin("step");
    usleep(50000); /* your work, and then a wait for the GPU */
    tracemerge_end();
  }
  tracemerge_end();
}
