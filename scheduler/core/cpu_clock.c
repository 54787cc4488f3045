/* CLOCK_THREAD_CPUTIME_ID for each task.
 *
 * Reading the thread's clock is a system call, so switches do it only once somebody
 * has asked. What the thread had used by then counts as the main task's.
 */

static void
cpu_clock_charge(struct scheduler *s, const struct timespec *thread_time)
{
    rb_hrtime_t now = rb_timespec2hrtime(thread_time);

    (s->cpu_mark ? s->current : &s->main)->cpu_time += rb_hrtime_sub(now, s->cpu_mark);
    s->cpu_mark = now;
}

static inline void
cpu_clock_switch(struct scheduler *s)
{
#ifdef CLOCK_THREAD_CPUTIME_ID
    struct timespec time;

    if (UNLIKELY(s->cpu_mark) && clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0) cpu_clock_charge(s, &time);
#endif
}

/* Turns the thread's `time`, which has just been read, into the current task's. */
void
rb_builtin_scheduler_cpu_time(struct timespec *time)
{
    struct scheduler *s = vm_scheduler(GET_THREAD());

    cpu_clock_charge(s, time);
    rb_hrtime2timespec(time, &s->current->cpu_time);
}
