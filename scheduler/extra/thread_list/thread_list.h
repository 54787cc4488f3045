#ifndef SCHEDULER_THREAD_LIST_H
#define SCHEDULER_THREAD_LIST_H
/* What other extras may use of Thread.list. */

#include "scheduler/extra/identity/identity.h"

static inline void thread_list_hide(bool (*hidden_p)(const rb_thread_t *));

#endif /* SCHEDULER_THREAD_LIST_H */
