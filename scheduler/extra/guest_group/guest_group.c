/* Fiber.group under another scheduler: its members run beside the light threads. */

#include "scheduler/extra/group/group.h"
#include "scheduler/extra/light/light.h"

static void
Init_scheduler_guest_group(void)
{
    group_set_host(host_scheduler);
}
