#ifndef SCHEDULER_API_H
#define SCHEDULER_API_H
/* What Ruby code sees: Fiber::BuiltinScheduler, its hooks, and the errors of its fibers. */

#include "scheduler/io/io.h"

static VALUE cFiber, cScheduler;

enum handler_result {
    HANDLER_ABSENT,
    HANDLER_FAILED,
    HANDLER_DONE,
};

/* A report on the tasks that is being written. */
struct description {
    VALUE text;
    size_t count, limit; /* of tasks */
};

/* Where an extra can take part, beside core's moments. Each may be NULL. */
struct api_points {
    /* An error that has ended a task goes through these, in this order. */
    bool (*expected_p)(const struct task *, VALUE error); /* if true, it is no failure */
    bool (*claim)(struct task *);                         /* true if nothing more is to be done */
    enum handler_result (*handle)(struct scheduler *, VALUE error, VALUE fiber); /* in place of printing it */
    const rb_thread_t *(*thread_of)(const struct task *); /* whose report_on_exception and the like apply, or NULL */

    /* Closing the scheduler goes through these, in this order. */
    void (*closing)(struct scheduler *);
    void (*draining)(struct scheduler *);    /* before each wait for the tasks to end */
    VALUE (*shutting_down)(VALUE scheduler); /* before the rest are killed; called again if it raises */
    bool (*ending_p)(const struct task *);   /* if true, closing does not kill it */

    /* Gets the arguments of #timeout_after. Runs its block, or returns Qundef. */
    VALUE (*timeout_after)(struct scheduler *, rb_hrtime_t deadline, int argc, const VALUE *argv);

    /* For #dump and deadlock reports, which may show a task under another; `annotate` is for #waits. */
    bool (*nested_p)(const struct task *);
    void (*describe_nested)(struct description *, struct task *, int depth);
    void (*annotate)(const struct task *, VALUE hash);
};

/* phase.c */
static inline struct scheduler *scheduler_behind_front(void);

/* Each of these raises unless `self` is what its name says. */
static struct scheduler *initialized_scheduler(VALUE self);
static struct scheduler *open_scheduler(VALUE self);
static inline struct scheduler *own_scheduler(VALUE self);

/* failure.c */
static inline VALUE failure_error(const struct task *task);
static inline size_t failure_count(const struct scheduler *s);
static void failure_collect(struct task *task);
static bool failure_concerns_main_p(VALUE error);
static void failure_write(VALUE report, VALUE error);
static void failure_print(const struct task *task, VALUE fiber, VALUE error);

/* lifecycle.c */
VALUE rb_builtin_scheduler_new(void);
static inline struct api_points *api_points(void);
static struct task *scheduler_new_task(struct scheduler *s, int argc, const VALUE *argv, int kw_splat);
static void scheduler_recheck_drained(struct scheduler *s);
static int scheduler_shut_down(struct scheduler *s, int state);
static VALUE scheduler_close(VALUE self);

/* describe.c */
static const char *describe_activity(const struct task *task);
static const struct task_wait *describe_pending_wait(const struct task *task);
static VALUE describe_target(const struct task_wait *wait);
static void describe_append(VALUE text, VALUE part);
static void describe_backtrace(VALUE text, const rb_execution_context_t *ec, int depth);
static void describe_branch(struct description *description, struct task *task, int depth);
static void describe_tasks(VALUE text, struct scheduler *s, size_t limit);

/* period.c */
static inline rb_hrtime_t period_from_setting(VALUE seconds, const char *name);
static inline VALUE period_to_setting(rb_hrtime_t period);

#endif /* SCHEDULER_API_H */
