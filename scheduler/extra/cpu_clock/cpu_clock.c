/* CLOCK_THREAD_CPUTIME_ID for each task.
 *
 * Reading the thread's clock is a system call, so switches do it only once somebody
 * has asked. What the thread had used by then counts as the main task's.
 */

struct cpu_clock {
    rb_hrtime_t mark; /* the thread's time when it was last shared out; 0 before the first reading */
};

static struct attachment cpu_clock_attachment;

static inline struct cpu_clock *
cpu_clock_of(const struct scheduler *s)
{
    return scheduler_state(s, &cpu_clock_attachment);
}

static inline rb_hrtime_t *
cpu_time_of(const struct task *task)
{
    return task_state(task, &cpu_clock_attachment);
}

static void
cpu_clock_charge(struct scheduler *s, struct task *task, const struct timespec *thread_time)
{
    rb_hrtime_t now = rb_timespec2hrtime(thread_time);

    *cpu_time_of(task) += rb_hrtime_sub(now, cpu_clock_of(s)->mark);
    cpu_clock_of(s)->mark = now ? now : 1;
}

static void
cpu_clock_switch(struct scheduler *s, struct task *to)
{
#ifdef CLOCK_THREAD_CPUTIME_ID
    struct timespec time;

    if (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0) cpu_clock_charge(s, current_task(s), &time);
#endif
}

/* Turns the thread's `time`, which has just been read, into the current task's. */
void
rb_builtin_scheduler_cpu_time(struct timespec *time)
{
    struct scheduler *s = current_scheduler();
    bool first = !cpu_clock_of(s)->mark;

    if (first) scheduler_observe(s, MOMENT_SWITCHING, cpu_clock_switch);
    cpu_clock_charge(s, first ? main_task(s) : current_task(s), time);
    rb_hrtime2timespec(time, cpu_time_of(current_task(s)));
}

static void
Init_scheduler_cpu_clock(void)
{
    static const struct module module = {.scheduler_size = sizeof(struct cpu_clock), .task_size = sizeof(rb_hrtime_t)};

    cpu_clock_attachment = module_attach(&module);
}
