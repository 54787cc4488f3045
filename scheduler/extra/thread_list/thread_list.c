/* The tasks' Threads in Thread.list and ThreadGroup#list, so that a dump of all
 * threads shows them. Nothing is kept for this: the list makes those that are missing. */

#include "scheduler/extra/thread_list/thread_list.h"
#include "scheduler/extra/thread_list/thread_list_vm.h"

static bool (*thread_hidden_p)(const rb_thread_t *);

/* Leaves some real threads out. Their tasks are still listed. */
static inline void
thread_list_hide(bool (*hidden_p)(const rb_thread_t *))
{
    thread_hidden_p = hidden_p;
}

static void
thread_list_add_tasks(VALUE threads, VALUE group, struct scheduler *s)
{
    struct task *task;

    EACH_TASK(s, task) {
        const rb_thread_t *so_far = identity_so_far(task);

        if (task_life(task) >= TASK_SETTLED) continue;
        if (!NIL_P(group) && vm_thread_group(so_far ? so_far : scheduler_thread(s)) != group) continue;
        rb_ary_push(threads, vm_thread_object(identity_get(task)));
    }
}

/* `threads` has the real ones of `group`, or with nil of all groups. Returns it. */
VALUE
rb_builtin_scheduler_complete_list(VALUE threads, VALUE group)
{
    rb_thread_t *th;

    VM_EACH_THREAD(th) {
        if (thread_hidden_p && thread_hidden_p(th)) rb_ary_delete_same(threads, vm_thread_object(th));
        if (vm_scheduler(th)) thread_list_add_tasks(threads, group, vm_scheduler(th));
    }
    return threads;
}
