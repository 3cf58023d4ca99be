/* Mark regions for tracemerge. They do nothing when no recorder runs.
 *
 *     cc app.c $(tracemerge flags)
 *
 * Regions nest within each thread. They do not wait for the GPU: synchronise before both calls.
 * Fortran needs no header: call tracemerge_begin("solve") and call tracemerge_end().
 */
#ifndef TRACEMERGE_H
#define TRACEMERGE_H

#ifdef __cplusplus
extern "C" {
#endif

void tracemerge_begin(const char *name); /* the name is copied */
void tracemerge_end(void);

#ifdef __cplusplus
}

namespace tracemerge {

/* A region that lasts as long as its scope: tracemerge::Region solve("solve"); */
class Region {
   public:
    explicit Region(const char *name) { tracemerge_begin(name); }
    ~Region() { tracemerge_end(); }
    Region(const Region &) = delete;
    Region &operator=(const Region &) = delete;
};

} // namespace tracemerge
#endif
#endif
