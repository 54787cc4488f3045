#ifndef SCHEDULER_SLICE_H
#define SCHEDULER_SLICE_H
/* What other extras may use of time slices. */

#include "scheduler/api/api.h"

static void slice_set(struct scheduler *s, rb_hrtime_t period);

#endif /* SCHEDULER_SLICE_H */
