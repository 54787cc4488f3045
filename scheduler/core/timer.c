/* Deadlines, and the heap that orders them. Equal deadlines keep their order. */

#define HEAP_ARITY 4 /* fewer levels than 2, and the children share cache lines */

/* Zero stays zero, which saves `sleep 0` a look at the clock. */
static rb_hrtime_t
deadline_after(rb_hrtime_t duration)
{
    if (duration == 0) return 0;

    rb_hrtime_t deadline = rb_hrtime_add(rb_hrtime_now(), duration);
    return deadline == NO_DEADLINE ? deadline - 1 : deadline;
}

static rb_hrtime_t
deadline_from_timeval(const struct timeval *timeout)
{
    if (!timeout) return NO_DEADLINE;
    return timeout->tv_sec < 0 ? 0 : deadline_after(rb_timeval2hrtime(timeout));
}

/* Accepts what Kernel#sleep does, with the same errors. */
static inline rb_hrtime_t
deadline_from_interval(VALUE interval)
{
    if (NIL_P(interval)) return NO_DEADLINE;
    if (interval == INT2FIX(0)) return 0;

    struct timespec duration = rb_time_timespec_interval(interval);
    return deadline_after(rb_timespec2hrtime(&duration));
}

/* Accepts what Thread#join does: also negative and infinite numbers. */
static rb_hrtime_t
deadline_from_limit(VALUE limit)
{
    if (NIL_P(limit)) return NO_DEADLINE;

    double nanoseconds = ceil(NUM2DBL(limit) * (double)RB_HRTIME_PER_SEC);
    if (nanoseconds <= 0) return 0;
    return deadline_after(nanoseconds < (double)INT64_MAX ? (rb_hrtime_t)nanoseconds : RB_HRTIME_MAX);
}

static rb_hrtime_t
deadline_from_checked_limit(VALUE limit)
{
    if (RB_FLOAT_TYPE_P(limit) && isnan(RFLOAT_VALUE(limit))) rb_raise(rb_eFloatDomainError, "NaN");
    return deadline_from_limit(limit);
}

static inline rb_hrtime_t
earlier(rb_hrtime_t a, rb_hrtime_t b)
{
    return a < b ? a : b;
}

/* Without branches, since the CPU would guess half of them wrong. */
static inline bool
timer_before_p(const struct timer *a, const struct timer *b)
{
    return (a->deadline < b->deadline) | ((a->deadline == b->deadline) & ((int32_t)(a->sequence - b->sequence) < 0));
}

static inline size_t
timer_lesser(const struct timer *heap, size_t a, size_t b)
{
    return a + (b - a) * timer_before_p(&heap[b], &heap[a]);
}

/* Four children are compared in two pairs, which the CPU can do at once. */
static inline size_t
timer_least_child(const struct timer *heap, size_t first, size_t size)
{
    if (first + HEAP_ARITY <= size) return timer_lesser(heap, timer_lesser(heap, first, first + 1), timer_lesser(heap, first + 2, first + 3));

    size_t least = first;
    for (size_t child = first + 1; child < size; child++) least = timer_lesser(heap, least, child);
    return least;
}

static inline struct timer_record *
timer_record(const struct scheduler *s, uint32_t number)
{
    return rb_darray_ref(s->timer_records, number);
}

static inline void
timer_place(struct scheduler *s, struct timer *heap, size_t index, struct timer timer)
{
    heap[index] = timer;
    timer_record(s, timer.number)->position = (uint32_t)index;
}

/* Puts `timer` in the hole at `index`, or as far up or down as it belongs. */
static void
timer_settle(struct scheduler *s, size_t index, struct timer timer)
{
    struct timer *heap = rb_darray_data_ptr(s->timers);
    size_t size = rb_darray_size(s->timers);

    while (index > 0 && timer_before_p(&timer, &heap[(index - 1) / HEAP_ARITY])) {
        timer_place(s, heap, index, heap[(index - 1) / HEAP_ARITY]);
        index = (index - 1) / HEAP_ARITY;
    }

    for (size_t first; (first = index * HEAP_ARITY + 1) < size;) {
        size_t least = timer_least_child(heap, first, size);

        if (!timer_before_p(&heap[least], &timer)) break;
        timer_place(s, heap, index, heap[least]);
        index = least;
    }

    timer_place(s, heap, index, timer);
}

static void
timer_add(struct scheduler *s, struct task_wait *wait, rb_hrtime_t deadline)
{
    VM_ASSERT(wait->timer == NO_TIMER && wait->state == WAIT_PENDING);
    if (s->unused_timer == NO_TIMER) {
        rb_darray_append(&s->timer_records, (struct timer_record){.position = NO_TIMER});
        s->unused_timer = (uint32_t)rb_darray_size(s->timer_records) - 1;
    }

    struct timer timer = {.deadline = deadline, .sequence = s->timer_sequence++, .number = s->unused_timer};
    struct timer_record *record = timer_record(s, timer.number);

    rb_darray_append(&s->timers, timer);
    s->unused_timer = record->position;
    record->wait = wait;
    wait->timer = timer.number;
    timer_settle(s, rb_darray_size(s->timers) - 1, timer);
}

static void
timer_remove(struct scheduler *s, struct task_wait *wait)
{
    struct timer_record *record = timer_record(s, wait->timer);
    size_t index = record->position, last = rb_darray_size(s->timers) - 1;

    VM_ASSERT(record->wait == wait && rb_darray_get(s->timers, index).number == wait->timer);
    record->position = s->unused_timer;
    s->unused_timer = wait->timer;
    wait->timer = NO_TIMER;
    rb_darray_pop(s->timers, 1);
    if (index != last) timer_settle(s, index, rb_darray_get(s->timers, last));
}

static inline size_t
timer_count(const struct scheduler *s)
{
    return rb_darray_size(s->timers);
}

static inline struct task_wait *
timer_first_wait(const struct scheduler *s)
{
    return timer_record(s, rb_darray_get(s->timers, 0).number)->wait;
}

static inline rb_hrtime_t
timer_next_deadline(const struct scheduler *s)
{
    return rb_darray_size(s->timers) ? rb_darray_get(s->timers, 0).deadline : NO_DEADLINE;
}
