/* Ractor#take, Ractor.receive, .yield and .select.
 *
 * A Ractor has room for one sleeping thread, so its tasks wait in a list beside
 * that, under the Ractor's lock. An event wakes all who wait for its kind, and
 * the VM looks again at what each of them wants.
 */

void rb_ractor_lock_self(rb_ractor_t *ractor);
void rb_ractor_unlock_self(rb_ractor_t *ractor);

struct ractor_waiter {
    struct ccan_list_node node;
    struct offload offload;
    rb_ractor_t *ractor;
    int events;
    bool listed;
};

/* The waiter may be gone when this returns. */
static void
ractor_waiter_wake(struct ractor_waiter *waiter)
{
    VM_ASSERT(waiter->listed);
    waiter->listed = false;
    ccan_list_del(&waiter->node);
    rb_pool_fulfil(&waiter->offload.job);
}

void
rb_builtin_scheduler_ractor_wake(struct ccan_list_head *waiters, int events)
{
    struct ractor_waiter *waiter, *next;

    ccan_list_for_each_safe(waiters, waiter, next, node) {
        if (waiter->events & events) ractor_waiter_wake(waiter);
    }
}

static void
ractor_waiter_withdraw(void *argument)
{
    struct ractor_waiter *waiter = argument;

    rb_ractor_lock_self(waiter->ractor);
    if (waiter->listed) ractor_waiter_wake(waiter);
    rb_ractor_unlock_self(waiter->ractor);
}

int
rb_builtin_scheduler_ractor_wait(rb_ractor_t *ractor, struct ccan_list_head *waiters, int events)
{
    struct scheduler *s = current_scheduler();
    struct ractor_waiter waiter = {.ractor = ractor, .events = events, .listed = true};

    waiter.offload = (struct offload){
        .scheduler = s,
        .activity = "ractor",
        .target = Qnil,
        .unblock = ractor_waiter_withdraw,
        .unblock_data = &waiter,
    };
    offload_expect(&waiter.offload);
    ccan_list_add_tail(waiters, &waiter.node);
    rb_ractor_unlock_self(ractor);
    return offload_finish(&waiter.offload);
}
