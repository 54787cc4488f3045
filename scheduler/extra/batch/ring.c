/* Several recv(2) or send(2) calls in one system call, by io_uring(7).
 *
 * With MSG_DONTWAIT each completes while it is submitted. So nothing is ever in flight,
 * and a ring has no state between batches. It belongs to a native thread, whose
 * schedulers share it. It is registered with that thread, and so needs no descriptor.
 */

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* A ring is used only if a batch of this size takes at most this share of the plain calls' time. */
#define TRIAL_SIZE 16
#define TRIAL_PERCENT 80
#define TRIAL_ROUNDS 8

struct ring_call {
    void *base;
    size_t size;
    int fd;
    int result; /* a count, or a negated errno */
};

struct ring {
    struct io_uring_params parameters;
    char *queues; /* NULL if this thread does without */
    size_t queues_size;
    struct io_uring_sqe *entries;
    unsigned int index; /* among the thread's registered rings */
};

static pthread_key_t ring_key;

/* The kernel has turned a batch down, as it does under a filter that came later. */
static rb_atomic_t rings_refused;

static inline unsigned int *
ring_field(const struct ring *ring, unsigned int offset)
{
    return (unsigned int *)(ring->queues + offset);
}

static long
ring_enter(const struct ring *ring, unsigned int submit, unsigned int await)
{
    return syscall(SYS_io_uring_enter, ring->index, submit, await, IORING_ENTER_REGISTERED_RING | IORING_ENTER_GETEVENTS, NULL, 0);
}

/* A call that the kernel does not take fails with EAGAIN, and has moved nothing. */
static void
ring_perform(const struct ring *ring, int opcode, struct ring_call *calls, unsigned int count, int flags)
{
    const struct io_uring_params *parameters = &ring->parameters;
    const struct io_uring_cqe *completions = (struct io_uring_cqe *)(ring->queues + parameters->cq_off.cqes);
    unsigned int *tail = ring_field(ring, parameters->sq_off.tail), *taken = ring_field(ring, parameters->cq_off.head);

    VM_ASSERT(count <= RING_SIZE);
    for (unsigned int i = 0; i < count; i++) {
        ring->entries[(*tail + i) % RING_SIZE] = (struct io_uring_sqe){
            .opcode = (unsigned char)opcode,
            .fd = calls[i].fd,
            .addr = (uintptr_t)calls[i].base,
            .len = (unsigned int)calls[i].size,
            .msg_flags = MSG_DONTWAIT | flags,
            .user_data = i,
        };
        calls[i].result = -EAGAIN;
    }

    /* The kernel looks at the ring only inside these calls, so no fence is needed. */
    *tail += count;
    long submitted = ring_enter(ring, count, count);
    *tail = *ring_field(ring, parameters->sq_off.head);
    if (submitted < 0) RUBY_ATOMIC_SET(rings_refused, true);

    for (; submitted > 0; submitted--) {
        while (*taken == *ring_field(ring, parameters->cq_off.tail)) ring_enter(ring, 0, 1);

        const struct io_uring_cqe *completion = &completions[(*taken)++ % parameters->cq_entries];
        calls[completion->user_data].result = completion->res;
    }
}

static void
ring_unmap(struct ring *ring)
{
    if (ring->queues) munmap(ring->queues, ring->queues_size);
    if (ring->entries) munmap(ring->entries, RING_SIZE * sizeof(*ring->entries));
    ring->queues = NULL;
    ring->entries = NULL;
}

/* The kernel ends the registration with the thread. */
static void
ring_free(void *ring)
{
    ring_unmap(ring);
    free(ring);
}

/* A forked child has no use for it. */
static void *
ring_map(int fd, size_t size, off_t offset)
{
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

    if (base == MAP_FAILED) return NULL;
    madvise(base, size, MADV_DONTFORK);
    return base;
}

/* Needs Linux 6.1. */
static bool
ring_open(struct ring *ring)
{
    struct io_uring_params *parameters = &ring->parameters;

    parameters->flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_SUBMIT_ALL;
    int fd = (int)syscall(SYS_io_uring_setup, RING_SIZE, parameters);
    if (fd < 0) return false;

    struct io_uring_rsrc_update registration = {.offset = -1U, .data = fd};

    /* Both queues are in one mapping, and the array of submissions comes last. */
    ring->queues_size = parameters->sq_off.array + RING_SIZE * sizeof(unsigned int);
    ring->queues = ring_map(fd, ring->queues_size, IORING_OFF_SQ_RING);
    ring->entries = ring_map(fd, RING_SIZE * sizeof(*ring->entries), IORING_OFF_SQES);

    bool opened = ring->queues && ring->entries && syscall(SYS_io_uring_register, fd, IORING_REGISTER_RING_FDS, &registration, 1) == 1;
    close(fd);
    ring->index = registration.offset;
    for (unsigned int i = 0; opened && i < RING_SIZE; i++) ring_field(ring, parameters->sq_off.array)[i] = i;
    return opened;
}

/* A batch saves only the way into the kernel and back, which on some machines is cheap.
 * So time both ways, by peeking at the byte that `fd` has. */
static bool
ring_trial(const struct ring *ring, int fd)
{
    rb_hrtime_t plain = RB_HRTIME_MAX, batched = RB_HRTIME_MAX;
    struct ring_call calls[TRIAL_SIZE];
    char byte;

    for (int i = 0; i < TRIAL_SIZE; i++) calls[i] = (struct ring_call){&byte, 1, fd};
    for (int round = 0; round < TRIAL_ROUNDS; round++) {
        rb_hrtime_t start = rb_hrtime_now();
        for (int i = 0; i < TRIAL_SIZE; i++) recv(fd, &byte, 1, MSG_DONTWAIT | MSG_PEEK);
        rb_hrtime_t middle = rb_hrtime_now();
        ring_perform(ring, IORING_OP_RECV, calls, TRIAL_SIZE, MSG_PEEK);

        plain = earlier(plain, middle - start);
        batched = earlier(batched, rb_hrtime_now() - middle);
    }
    return calls[0].result == 1 && batched * 100 <= plain * TRIAL_PERCENT;
}

static bool
ring_pays_p(const struct ring *ring)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) return false;

    bool pays = send(ends[1], "", 1, MSG_DONTWAIT) == 1 && ring_trial(ring, ends[0]);
    close(ends[0]);
    close(ends[1]);
    return pays;
}

/* The native thread's ring, or NULL. */
static const struct ring *
ring_get(void)
{
    struct ring *ring = pthread_getspecific(ring_key);

    if (UNLIKELY(!ring)) {
        if (!(ring = calloc(1, sizeof(*ring))) || pthread_setspecific(ring_key, ring) != 0) {
            free(ring);
            return NULL;
        }

        /* A seccomp filter may kill the process for a call that it does not know. */
        if (!ruby_backend_linux_calls || prctl(PR_GET_SECCOMP) > 0 || !ring_open(ring) || !ring_pays_p(ring)) ring_unmap(ring);
    }
    return ring->queues && !RUBY_ATOMIC_LOAD(rings_refused) ? ring : NULL;
}

/* Whether ring_get has been tried on this native thread, and has failed. */
static inline bool
ring_known_absent_p(void)
{
    const struct ring *ring = pthread_getspecific(ring_key);

    return ring && !ring->queues;
}

static void
ring_after_fork(void)
{
    free(pthread_getspecific(ring_key));
    pthread_setspecific(ring_key, NULL);
}
