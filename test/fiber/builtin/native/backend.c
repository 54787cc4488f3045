/* The contract in scheduler/backend/backend.h. */

#include "scheduler/backend/backend.c"

#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "check.h"

static const struct timespec no_time, moment = {.tv_nsec = 20 * MILLISECOND};
static struct backend *subject;
static struct backend_event batch[BACKEND_BATCH];
static int ends[2]; /* a connected pair of sockets */

/* All that one wait reports, which must be about `fd` and have `tag`. */
static int
reported(int fd, uint32_t tag, const struct timespec *timeout)
{
    int count = rb_backend_wait(subject, timeout, batch), events = 0;

    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        CHECK(batch[i].fd == fd && batch[i].tag == tag && batch[i].events);
        events |= batch[i].events;
    }
    return events;
}

static bool
quiet_p(void)
{
    return rb_backend_wait(subject, &no_time, batch) == 0;
}

static void
watch(int fd, uint32_t tag, int previous, int events)
{
    CHECK(rb_backend_watch(subject, fd, tag, previous, events) == 0);
}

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

static int
owned_descriptors(int owned[3])
{
    int count = 0;

    for (int fd = 0; fd < 1024; fd++) {
        if (!rb_backend_owns_p(fd)) continue;

        CHECK(count < 3);
        owned[count++] = fd;
    }
    return count;
}

static void
test_readiness_is_reported_while_it_lasts(void)
{
    put(ends[1]);
    watch(ends[0], UINT32_MAX, 0, POLLIN);
    for (int i = 0; i < 3; i++) CHECK(reported(ends[0], UINT32_MAX, NULL) == POLLIN);
    take(ends[0]);
    CHECK(rb_backend_wait(subject, &moment, batch) == 0);
}

static void
test_exactly_the_latest_events_are_watched(void)
{
    static const int steps[] = {POLLIN, POLLIN | POLLOUT, POLLOUT, POLLOUT, POLLIN, 0, POLLIN | POLLOUT, 0};

    put(ends[1]);
    for (uint32_t i = 0; i < sizeof(steps) / sizeof(*steps); i++) {
        watch(ends[0], i, i ? steps[i - 1] : 0, steps[i]);
        CHECK(reported(ends[0], i, &no_time) == steps[i]);
    }
    close(ends[1]);
    ends[1] = -1;
    CHECK(quiet_p());
}

static void
test_a_reused_number_is_watched_anew(void)
{
    int fresh[2];

    watch(ends[0], 1, 0, POLLIN | POLLOUT);
    CHECK(pipe(fresh) == 0 && dup2(fresh[0], ends[0]) == ends[0]);
    put(fresh[1]);
    CHECK(quiet_p());
    watch(ends[0], 2, POLLIN | POLLOUT, POLLIN);
    CHECK(reported(ends[0], 2, NULL) == POLLIN);
    close(fresh[0]);
    close(fresh[1]);
}

static void
test_a_half_close_is_no_hang_up(void)
{
    watch(ends[0], 1, 0, POLLIN);
    CHECK(shutdown(ends[1], SHUT_WR) == 0);
    for (int i = 0; i < 2; i++) CHECK((reported(ends[0], 1, NULL) & (POLLIN | POLLHUP | POLLERR)) == POLLIN);
}

static void
test_either_end_of_a_pipe_hears_that_the_other_is_closed(void)
{
    for (int kept = 0; kept < 2; kept++) {
        int pair[2], events = kept ? POLLOUT : POLLIN;

        CHECK(pipe(pair) == 0 && fcntl(pair[1], F_SETFL, O_NONBLOCK) == 0);
        while (kept && write(pair[1], batch, sizeof(batch)) > 0) continue;
        watch(pair[kept], 1, 0, events);
        CHECK(quiet_p());
        close(pair[!kept]);
        for (int i = 0; i < 2; i++) CHECK(reported(pair[kept], 1, NULL) & (events | POLLHUP | POLLERR));
        close(pair[kept]);
    }
}

static void
test_the_end_of_a_named_fifo_is_reported_or_it_is_refused(void)
{
    CHECK(mkfifo("fifo", 0600) == 0);
    int reader = open("fifo", O_RDONLY | O_NONBLOCK), writer = open("fifo", O_WRONLY);
    CHECK(unlink("fifo") == 0);

    int result = rb_backend_watch(subject, reader, 1, 0, POLLIN);
    CHECK(result == 0 || errno == EPERM);
    CHECK((result < 0) == rb_backend_hides_end_p(reader));
    close(writer);
    CHECK(result < 0 || reported(reader, 1, &moment) & (POLLIN | POLLHUP));
    close(reader);
}

static void
test_a_terminal_that_has_hung_up_is_reported_until_it_is_dropped(void)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);

    CHECK(master >= 0 && grantpt(master) == 0 && unlockpt(master) == 0);
    int terminal = open(ptsname(master), O_RDWR | O_NOCTTY);
    watch(terminal, 1, 0, POLLIN);
    close(master);

    int events = reported(terminal, 1, NULL);
    CHECK(events & (POLLIN | POLLHUP));
    CHECK(events & POLLNVAL ? quiet_p() : reported(terminal, 1, &moment) == events);
    close(terminal);
}

static void
test_what_cannot_be_watched_is_refused(void)
{
    int file = open("file", O_RDWR | O_CREAT, 0600), directory = open(".", O_RDONLY);

    CHECK(unlink("file") == 0);
    CHECK(rb_backend_watch(subject, file, 1, 0, POLLIN) < 0 && errno == EPERM);
    CHECK(rb_backend_watch(subject, directory, 1, 0, POLLIN) < 0 && errno == EPERM);
    close(file);
    close(directory);
    CHECK(rb_backend_watch(subject, file, 1, 0, POLLIN) < 0 && errno == EBADF);
    CHECK(quiet_p());
}

static void
test_more_than_a_batch_starves_nobody(void)
{
    enum { COUNT = BACKEND_BATCH + 50 };
    int copies[COUNT], seen[COUNT] = {0};

    put(ends[1]);
    for (uint32_t i = 0; i < COUNT; i++) watch(copies[i] = dup(ends[0]), i, 0, POLLIN | POLLOUT);
    for (int round = 0; round < 4; round++) {
        int count = rb_backend_wait(subject, NULL, batch);

        CHECK(count > 0 && count <= BACKEND_BATCH);
        for (int i = 0; i < count; i++) {
            CHECK(batch[i].tag < COUNT && copies[batch[i].tag] == batch[i].fd);
            seen[batch[i].tag] |= batch[i].events;
        }
    }
    for (int i = 0; i < COUNT; i++) CHECK(seen[i] == (POLLIN | POLLOUT) && close(copies[i]) == 0);
}

static double
seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void
test_wakes_never_block_and_one_wait_uses_them_up(void)
{
    for (int i = 0; i < 100000; i++) rb_backend_wake(subject);
    CHECK(rb_backend_wait(subject, NULL, batch) == 0);

    double start = seconds();
    CHECK(rb_backend_wait(subject, &moment, batch) == 0);
    CHECK(seconds() - start > 0.019);
}

#define ROUNDS 2000

static void *
wake_or_watch(void *unused)
{
    for (uint32_t i = 0; i < ROUNDS; i++) {
        take(ends[1]);
        if (i % 2) watch(ends[0], i, 0, POLLOUT);
        else rb_backend_wake(subject);
    }
    return NULL;
}

static void
test_another_thread_can_wake_and_watch(void)
{
    pthread_t thread;

    CHECK(pthread_create(&thread, NULL, wake_or_watch, NULL) == 0);
    for (uint32_t i = 0; i < ROUNDS; i++) {
        put(ends[0]);
        CHECK(reported(ends[0], i, NULL) == (i % 2 ? POLLOUT : 0));
        if (i % 2) watch(ends[0], i, POLLOUT, 0);
    }
    pthread_join(thread, NULL);
}

static rb_atomic_t interrupted;

static void *
interrupt(void *thread)
{
    while (!RUBY_ATOMIC_LOAD(interrupted)) {
        pthread_kill(*(pthread_t *)thread, SIGUSR1);
        usleep(1000);
    }
    return NULL;
}

static void
test_a_signal_is_no_failure(void)
{
    pthread_t self = pthread_self(), thread;

    CHECK(pthread_create(&thread, NULL, interrupt, &self) == 0);
    CHECK(rb_backend_wait(subject, NULL, batch) == 0);
    CHECK(rb_backend_wait(subject, &(struct timespec){.tv_sec = 2 * TIME_LIMIT}, batch) == 0);
    RUBY_ATOMIC_SET(interrupted, 1);
    pthread_join(thread, NULL);
}

static void
test_renewing_forgets_the_watches_but_not_a_wake(void)
{
    watch(ends[0], 1, 0, POLLOUT);
    rb_backend_wake(subject);
    CHECK(rb_backend_renew(subject, false) == 0);
    CHECK(rb_backend_wait(subject, NULL, batch) == 0);
    watch(ends[0], 2, 0, POLLOUT);
    CHECK(reported(ends[0], 2, NULL) == POLLOUT);
}

static void
test_renewing_a_lost_queue_leaves_its_numbers_alone(void)
{
    int owned[3], count = owned_descriptors(owned);

    for (int i = 0; i < count; i++) CHECK(dup2(ends[0], owned[i]) == owned[i]);
    CHECK(rb_backend_wait(subject, &no_time, batch) < 0);
    CHECK(rb_backend_renew(subject, true) == 0);
    for (int i = 0; i < count; i++) CHECK(!rb_backend_owns_p(owned[i]) && close(owned[i]) == 0);
    rb_backend_wake(subject);
    CHECK(rb_backend_wait(subject, NULL, batch) == 0);
}

static void
start_afresh(void *unused)
{
    int taken[8];

    /* One of these has the queue's number, where a child does not inherit it. */
    for (int i = 0; i < 8; i++) taken[i] = dup(ends[0]);
    rb_backend_close(subject, true);
    for (int i = 0; i < 8; i++) CHECK(close(taken[i]) == 0);

    CHECK((subject = rb_backend_open()) != NULL && quiet_p());
    watch(ends[1], 2, 0, POLLOUT);
    CHECK(reported(ends[1], 2, NULL) == POLLOUT);
}

static void
test_a_child_leaves_its_parents_queue_alone(void)
{
    watch(ends[0], 1, 0, POLLOUT);
    in_child(start_afresh, NULL);
    CHECK(reported(ends[0], 1, NULL) == POLLOUT);
}

/* Opens it with ever more room, from none. */
static void
open_without_standard_streams(void *unused)
{
    struct rlimit limit;
    int owned[3];

    rb_backend_close(subject, true);
    close(ends[0]);
    close(ends[1]);
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    getrlimit(RLIMIT_NOFILE, &limit);
    for (limit.rlim_cur = 4; CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0), !(subject = rb_backend_open()); limit.rlim_cur++) {
        CHECK(errno == EMFILE && owned_descriptors(owned) == 0);
    }

    int count = owned_descriptors(owned);
    CHECK(count >= 2 && fcntl(STDIN_FILENO, F_GETFD) < 0 && fcntl(STDOUT_FILENO, F_GETFD) < 0);
    for (int i = 0; i < count; i++) CHECK(owned[i] > STDERR_FILENO && fcntl(owned[i], F_GETFD) == FD_CLOEXEC);
    rb_backend_wake(subject);
    CHECK(rb_backend_wait(subject, NULL, batch) == 0);
}

static void
test_its_descriptors_avoid_the_standard_ones(void)
{
    in_child(open_without_standard_streams, NULL);
}

static int
open_descriptor_count(void)
{
    int count = 0;

    for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void
with_fixture(void (*test)(void))
{
    int before = open_descriptor_count(), owned[3];

    CHECK((subject = rb_backend_open()) != NULL && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    test();
    close_descriptor(ends[0]);
    close_descriptor(ends[1]);
    rb_backend_close(subject, false);
    CHECK(owned_descriptors(owned) == 0 && open_descriptor_count() == before);
}

/* It makes files in the current directory. */
int
main(void)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_cur < 1024) limit.rlim_cur = 1024;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    rb_backend_initialize();

    RUN(test_readiness_is_reported_while_it_lasts);
    RUN(test_exactly_the_latest_events_are_watched);
    RUN(test_a_reused_number_is_watched_anew);
    RUN(test_a_half_close_is_no_hang_up);
    RUN(test_either_end_of_a_pipe_hears_that_the_other_is_closed);
    RUN(test_the_end_of_a_named_fifo_is_reported_or_it_is_refused);
    RUN(test_a_terminal_that_has_hung_up_is_reported_until_it_is_dropped);
    RUN(test_what_cannot_be_watched_is_refused);
    RUN(test_more_than_a_batch_starves_nobody);
    RUN(test_wakes_never_block_and_one_wait_uses_them_up);
    RUN(test_another_thread_can_wake_and_watch);
    RUN(test_a_signal_is_no_failure);
    RUN(test_renewing_forgets_the_watches_but_not_a_wake);
    RUN(test_renewing_a_lost_queue_leaves_its_numbers_alone);
    RUN(test_a_child_leaves_its_parents_queue_alone);
    RUN(test_its_descriptors_avoid_the_standard_ones);
    return EXIT_SUCCESS;
}
