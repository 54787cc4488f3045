/* Sleeping while another thread wakes many tasks at a time.
 *
 * Asleep as a thread, ours is woken only once the GVL is free. Asleep in the
 * backend it is woken by the first unblock, and is on its way while the other
 * thread makes more. That hides a deadlock, so it is only tried briefly.
 */

#define BULK_WAKE 8

static bool
bulk_sleep(struct scheduler *s, const rb_hrtime_t *duration)
{
    rb_hrtime_t brief = duration ? earlier(*duration, PROBE_INTERVAL) : PROBE_INTERVAL;

    if (!s->woken_in_bulk || !TRICK(BULK)) return false;

    loop_sleep_in_backend(s, &brief);
    return true;
}

static void
bulk_note(struct scheduler *s)
{
    s->woken_in_bulk = s->ready_count >= BULK_WAKE && !rb_thread_alone();
}
