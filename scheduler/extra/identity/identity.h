#ifndef SCHEDULER_IDENTITY_H
#define SCHEDULER_IDENTITY_H
/* What other extras may use of a task's Thread. */

#include "scheduler/api/api.h"
#include "scheduler/extra/identity/identity_vm.h"

static rb_thread_t *identity_get(struct task *task);
static inline rb_thread_t *identity_so_far(const struct task *task);
static inline void identity_assign(struct task *task, rb_thread_t *identity);
static void identity_end_by(const struct task *task, VALUE error);

#endif /* SCHEDULER_IDENTITY_H */
