#ifndef SCHEDULER_LIGHT_H
#define SCHEDULER_LIGHT_H
/* What other extras may use of the hidden thread that runs the light ones. */

#include "scheduler/api/api.h"

static struct scheduler *host_scheduler(void);

#endif /* SCHEDULER_LIGHT_H */
