/* The contract in scheduler/pool/pool.h. ThreadSanitizer also sees whether each hand-over
 * orders the plain memory around it, and that nothing touches a job after its end. */

#include "scheduler/pool/pool.c"

#include <poll.h>

#include "check.h"

#define PATIENT (2 * TIME_LIMIT * NANOSECONDS)

static struct pool_inbox *mailbox;
static int gate[2], bell[2]; /* pipes, for jobs to wait on and for the inbox to ring */
static struct pool_job *received[64];
static int received_count;

static void
put(int fd)
{
    CHECK(write(fd, "x", 1) == 1);
}

static void
take(int fd)
{
    CHECK(read(fd, &(char){0}, 1) == 1);
}

static bool
readable_p(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
}

static void
ring(void *fd)
{
    put(*(int *)fd);
}

static void
receive(struct pool_job *job)
{
    CHECK(received_count < 64);
    received[received_count++] = job;
}

static int
collect(void)
{
    received_count = 0;
    rb_pool_inbox_collect(mailbox, receive);
    return received_count;
}

static struct pool_job *
submit(void *(*function)(void *), void *data, struct pool_inbox *inbox)
{
    struct pool_job *job = malloc(sizeof(*job));

    CHECK(job);
    *job = (struct pool_job){.function = function, .data = data, .inbox = inbox};
    CHECK(rb_pool_submit(job) == 0);
    return job;
}

static void *
finish(struct pool_job *job)
{
    CHECK(rb_pool_state(job, PATIENT) == JOB_DONE);

    void *result = job->result;
    errno = job->error;
    free(job);
    return result;
}

static void *
increment(void *number)
{
    ++*(int *)number;
    errno = EDOM;
    return number;
}

static void *
pass_gate(void *unused)
{
    return (void *)(intptr_t)read(gate[0], &(char){0}, 1);
}

static void
test_data_result_and_errno_are_handed_over(void)
{
    int number = 0;

    for (int i = 1; i <= 2000; i++) CHECK(finish(submit(increment, &number, NULL)) == &number && errno == EDOM && number == i);
}

static void *
identify(void *thread)
{
    *(pthread_t *)thread = pthread_self();
    return NULL;
}

static void
test_the_latest_idle_worker_is_reused(void)
{
    pthread_t first, second;

    finish(submit(identify, &first, NULL));
    finish(submit(identify, &second, NULL));
    CHECK(pthread_equal(first, second) && !pthread_equal(first, pthread_self()));
}

static void *
open_gate(void *count)
{
    for (int i = 0; i < *(int *)count; i++) put(gate[1]);
    return NULL;
}

static void
test_no_job_queues_behind_others(void)
{
    struct pool_job *jobs[50];
    int count = 50;

    for (int i = 0; i < count; i++) jobs[i] = submit(pass_gate, NULL, NULL);
    CHECK(rb_pool_state(jobs[0], MILLISECOND) == JOB_RUNNING);
    finish(submit(open_gate, &count, NULL));
    for (int i = 0; i < count; i++) CHECK(finish(jobs[i]) == (void *)1);
}

static void
test_an_interrupt_ends_the_job_at_any_stage(void)
{
    for (int i = 0; i < 500; i++) {
        struct pool_job *job = submit(pass_gate, NULL, mailbox);

        rb_pool_state(job, (uint64_t)(i % 50) * 2000);
        do rb_pool_interrupt(job); while (rb_pool_state(job, MILLISECOND) != JOB_DONE);
        CHECK(finish(job) == (void *)-1 && errno == EINTR && collect() == 0);
    }
}

static void
test_started_tells_whether_an_interrupted_job_ran(void)
{
    for (int i = 0; i < 2000; i++) {
        int number = 0;
        struct pool_job *job = submit(increment, &number, NULL);

        rb_pool_interrupt(job);
        CHECK(rb_pool_state(job, PATIENT) == JOB_DONE && number == job->started);
        CHECK(finish(job) == (number ? &number : (void *)-1) && errno == (number ? EDOM : EINTR));
    }
}

static void *
call_back_thrice(void *number)
{
    for (int i = 0; i < 3; i++) {
        void *answer = NULL;

        CHECK(rb_pool_call_back(increment, number, &answer) && answer == number);
        *(int *)number *= 10;
    }
    return NULL;
}

static void
test_a_worker_calls_back_through_the_inbox(void)
{
    CHECK(!rb_pool_call_back(increment, NULL, &(void *){0}));
    for (int round = 0; round < 200; round++) {
        int number = 0;
        struct pool_job *job = submit(call_back_thrice, &number, mailbox);

        for (int i = 0; i < 3; i++) {
            take(bell[0]);
            CHECK(collect() == 1 && received[0] == job && rb_pool_state(job, 0) == JOB_CALLING);
            rb_pool_answer(job, job->callback(job->callback_value));
        }
        take(bell[0]);
        CHECK(collect() == 1 && !finish(job) && number == 1110);
    }
}

static void
test_the_inbox_rings_once_and_keeps_the_order(void)
{
    struct pool_job jobs[4] = {{.inbox = mailbox}, {.inbox = mailbox}, {.inbox = mailbox}, {.inbox = mailbox}};

    for (int i = 0; i < 4; i++) rb_pool_expect(&jobs[i]);
    rb_pool_interrupt(&jobs[0]);
    CHECK(rb_pool_state(&jobs[0], MILLISECOND) == JOB_RUNNING && collect() == 0 && !readable_p(bell[0]));

    for (int i = 2; i >= 0; i--) rb_pool_fulfil(&jobs[i]);
    take(bell[0]);
    CHECK(!readable_p(bell[0]) && rb_pool_state(&jobs[1], 0) == JOB_DONE);
    CHECK(collect() == 2 && received[0] == &jobs[2] && received[1] == &jobs[0] && collect() == 0);

    rb_pool_fulfil(&jobs[3]);
    take(bell[0]);
    CHECK(collect() == 1 && received[0] == &jobs[3]);
}

struct proxy {
    struct pool_job job, *expected;
};

static void *
fulfil_and_vanish(void *proxy)
{
    struct pool_job *expected = ((struct proxy *)proxy)->expected;

    free(proxy);
    increment(expected->data);
    rb_pool_fulfil(expected);
    return NULL;
}

static void
test_a_detached_job_frees_itself_and_fulfils_another(void)
{
    for (int i = 0; i < 500; i++) {
        int number = 0;
        struct pool_job expected = {.data = &number};
        struct proxy *proxy = malloc(sizeof(*proxy));

        CHECK(proxy);
        *proxy = (struct proxy){{.function = fulfil_and_vanish, .data = proxy, .detached = true}, &expected};
        rb_pool_expect(&expected);
        CHECK(rb_pool_submit(&proxy->job) == 0 && rb_pool_state(&expected, PATIENT) == JOB_DONE && number == 1);
    }
}

static void
count_wake(void *number)
{
    increment(number);
}

static void
test_a_replaced_wake_has_ended(void)
{
    for (int i = 0; i < 1000; i++) {
        int number = 0, *wakes = calloc(1, sizeof(*wakes));

        CHECK(wakes);
        rb_pool_inbox_notify(mailbox, count_wake, wakes);
        struct pool_job *job = submit(increment, &number, mailbox);
        rb_pool_state(job, (uint64_t)(i % 50) * 1000);
        rb_pool_inbox_notify(mailbox, NULL, NULL);

        int before = *wakes;
        usleep(100); /* lets the job end before we take the lock again, which would hide a race */
        finish(job);
        CHECK(before <= 1 && *wakes == before && collect() == 0);
        free(wakes);
    }
}

static void
cross_off(struct pool_job *job)
{
    job->function = NULL;
}

/* As a scheduler does: sleeps until the inbox rings, with several jobs under way. */
static void *
own_jobs(void *unused)
{
    enum { AT_ONCE = 8, ROUNDS = 200 };
    struct pool_inbox *inbox = rb_pool_inbox_new();
    int own_bell[2], numbers[AT_ONCE] = {0};

    CHECK(inbox && pipe(own_bell) == 0);
    rb_pool_inbox_notify(inbox, ring, &own_bell[1]);
    for (int round = 1; round <= ROUNDS; round++) {
        struct pool_job *jobs[AT_ONCE];

        for (int i = 0; i < AT_ONCE; i++) jobs[i] = submit(increment, &numbers[i], inbox);
        for (int i = 0; i < AT_ONCE; i++) {
            while (jobs[i]->function) {
                take(own_bell[0]);
                rb_pool_inbox_collect(inbox, cross_off);
            }
            CHECK(numbers[i] == round && finish(jobs[i]) == &numbers[i]);
        }
    }
    rb_pool_inbox_free(inbox);
    close(own_bell[0]);
    close(own_bell[1]);
    return NULL;
}

static void
test_owners_on_several_threads_lose_no_wake(void)
{
    pthread_t owners[4];

    for (int i = 0; i < 4; i++) CHECK(pthread_create(&owners[i], NULL, own_jobs, NULL) == 0);
    for (int i = 0; i < 4; i++) pthread_join(owners[i], NULL);
}

static void *
check_signals(void *unused)
{
    sigset_t blocked;

    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGCHLD) && !sigismember(&blocked, SIGPIPE));
    return NULL;
}

static void
test_workers_leave_the_process_signals_to_others(void)
{
    sigset_t blocked;

    finish(submit(check_signals, NULL, NULL));
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    CHECK(!sigismember(&blocked, SIGCHLD));
}

static void
go_on_after_fork(void *argument)
{
    struct pool_job **jobs = argument, expected = {.inbox = mailbox};
    int number = 0;

    rb_pool_after_fork();
    rb_pool_interrupt(jobs[0]);
    rb_pool_answer(jobs[1], NULL);
    for (int i = 0; i < 2; i++) CHECK(finish(jobs[i]) == (void *)-1 && errno == EINTR);
    CHECK(collect() == 0);

    rb_pool_expect(&expected);
    rb_pool_fulfil(&expected);
    take(bell[0]);
    CHECK(collect() == 1 && received[0] == &expected);
    CHECK(finish(submit(increment, &number, NULL)) == &number && number == 1);
}

static void
test_a_child_has_none_of_its_parents_jobs(void)
{
    int number = 0;
    struct pool_job *jobs[] = {submit(pass_gate, NULL, mailbox), submit(call_back_thrice, &number, mailbox)};

    take(bell[0]); /* the second is CALLING, and stays in the inbox */
    in_child(go_on_after_fork, jobs);

    put(gate[1]);
    while (rb_pool_state(jobs[1], PATIENT) == JOB_CALLING) rb_pool_answer(jobs[1], increment(&number));
    CHECK(finish(jobs[0]) == (void *)1 && !finish(jobs[1]) && number == 1110);
}

static pthread_key_t farewell;

static void *
ring_at_exit(void *unused)
{
    pthread_setspecific(farewell, &bell[1]);
    return NULL;
}

static void
test_an_idle_worker_ends(void)
{
    int number = 0;

    CHECK(pthread_key_create(&farewell, ring) == 0);
    finish(submit(ring_at_exit, NULL, NULL));
    take(bell[0]);
    CHECK(finish(submit(increment, &number, NULL)) == &number);
}

static void
test_only_idle_workers_make_room(void)
{
    struct pool_job *busy = submit(pass_gate, NULL, NULL);

    for (int i = 0; i < 200; i++) {
        finish(submit(ring_at_exit, NULL, NULL));
        CHECK(rb_pool_make_room(i % 2) && readable_p(bell[0]));
        take(bell[0]);
    }
    while (rb_pool_make_room(true)) continue;
    put(gate[1]);
    CHECK(finish(busy) == (void *)1);
}

static void
with_fixture(void (*test)(void))
{
    CHECK((mailbox = rb_pool_inbox_new()) != NULL && pipe(gate) == 0 && pipe(bell) == 0);
    rb_pool_inbox_notify(mailbox, ring, &bell[1]);
    test();
    rb_pool_inbox_free(mailbox);
    for (int i = 0; i < 2; i++) CHECK(close(gate[i]) == 0 && close(bell[i]) == 0);
}

int
main(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    CHECK(rb_pool_initialize(SIGUSR1) == 0);

    RUN(test_a_child_has_none_of_its_parents_jobs);
    RUN(test_data_result_and_errno_are_handed_over);
    RUN(test_the_latest_idle_worker_is_reused);
    RUN(test_no_job_queues_behind_others);
    RUN(test_an_interrupt_ends_the_job_at_any_stage);
    RUN(test_started_tells_whether_an_interrupted_job_ran);
    RUN(test_a_worker_calls_back_through_the_inbox);
    RUN(test_the_inbox_rings_once_and_keeps_the_order);
    RUN(test_a_detached_job_frees_itself_and_fulfils_another);
    RUN(test_a_replaced_wake_has_ended);
    RUN(test_owners_on_several_threads_lose_no_wake);
    RUN(test_workers_leave_the_process_signals_to_others);
    RUN(test_an_idle_worker_ends);
    RUN(test_only_idle_workers_make_room);
    return EXIT_SUCCESS;
}
