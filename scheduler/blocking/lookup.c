/* Questions to the system's resolver, each in a worker.
 *
 * Whoever asks a question that is already under way shares its answer, as in Go.
 * Nothing is cached. The resolver cannot be interrupted, so a lookup owns its
 * question and goes on when those who asked have left. Any thread may be here,
 * with or without the GVL.
 */

#include <netdb.h>
#include <pthread.h>
#include <search.h>

struct lookup;

/* Compared as bytes, so it must be zeroed first. */
struct question {
    void (*ask)(struct lookup *);
    int family, socket_type, protocol, flags;
    size_t key_size;     /* a name or an address */
    size_t service_size;
    size_t answer_size;  /* room for the answer's text */
    size_t service_room; /* how much of that, at its end, is for a service's name */
};

struct lookup {
    struct pool_job job;
    struct question question;
    const char *key, *service; /* NULL if their size is 0 */

    /* Under the lock. */
    struct ccan_list_head askers;
    size_t references;

    int status, error;
    struct addrinfo *addresses;
    struct hostent host, *found_host;
    char *answer;

    uint64_t text[];
};

/* A task waits for `job`. Anybody else has `answered` called on the worker. */
struct asker {
    struct ccan_list_node node;
    struct lookup *lookup;
    struct pool_job *job;
    void (*answered)(struct asker *);
    bool waiting;
};

static struct {
    pthread_mutex_t lock;
    void *tree; /* for tsearch(3): the lookups that are under way */
} lookups = {PTHREAD_MUTEX_INITIALIZER};

static void
lookups_after_fork(void)
{
    pthread_mutex_init(&lookups.lock, NULL);
    lookups.tree = NULL;
}

static int
lookup_compare(const void *a, const void *b)
{
    const struct lookup *first = a, *second = b;
    int order = memcmp(&first->question, &second->question, sizeof(first->question));

    return order ? order : memcmp(first->text, second->text, first->question.key_size + first->question.service_size);
}

static void
lookup_release(struct lookup *lookup)
{
    pthread_mutex_lock(&lookups.lock);
    bool last = --lookup->references == 0;
    pthread_mutex_unlock(&lookups.lock);

    if (!last) return;
    if (lookup->addresses) freeaddrinfo(lookup->addresses);
    free(lookup);
}

static void *
lookup_answer(void *argument)
{
    struct lookup *lookup = argument;

    errno = 0;
    lookup->question.ask(lookup);
    lookup->error = errno;

    pthread_mutex_lock(&lookups.lock);
    tdelete(lookup, &lookups.tree, lookup_compare);
    for (struct asker *asker; (asker = ccan_list_pop(&lookup->askers, struct asker, node)) != NULL;) {
        asker->waiting = false;
        if (asker->job) {
            rb_pool_fulfil(asker->job);
            continue;
        }
        pthread_mutex_unlock(&lookups.lock);
        asker->answered(asker);
        pthread_mutex_lock(&lookups.lock);
    }
    pthread_mutex_unlock(&lookups.lock);

    lookup_release(lookup);
    return NULL;
}

/* A child forked in the middle of a lookup would find the resolver's locks taken. */
static void *
lookup_run(void *lookup)
{
    return rb_thread_prevent_fork(lookup_answer, lookup);
}

static struct lookup *
lookup_new(const struct question *question, const void *key, const char *service)
{
    size_t answer_at = (question->key_size + question->service_size) / sizeof(uint64_t) + 1;
    struct lookup *lookup = calloc(1, sizeof(*lookup) + answer_at * sizeof(uint64_t) + question->answer_size);

    if (!lookup) return NULL;

    lookup->job = (struct pool_job){.function = lookup_run, .data = lookup, .detached = true};
    memcpy(&lookup->question, question, sizeof(*question));
    if (question->key_size) lookup->key = memcpy(lookup->text, key, question->key_size);
    if (question->service_size) lookup->service = memcpy((char *)lookup->text + question->key_size, service, question->service_size);
    lookup->answer = (char *)&lookup->text[answer_at];
    lookup->references = 1; /* the worker's */
    ccan_list_head_init(&lookup->askers);
    return lookup;
}

/* Returns 0 or an errno. The asker must release its lookup after the answer. */
static int
lookup_ask(struct asker *asker, const struct question *question, const void *key, const char *service)
{
    struct lookup *fresh = lookup_new(question, key, service);

    if (!fresh) return ENOMEM;

    pthread_mutex_lock(&lookups.lock);
    struct lookup **found = tsearch(fresh, &lookups.tree, lookup_compare), *lookup = found ? *found : NULL;
    int error = !lookup ? ENOMEM : lookup == fresh ? rb_pool_submit(&fresh->job) : 0;

    if (!error) {
        asker->lookup = lookup;
        asker->waiting = true;
        lookup->references++;
        ccan_list_add_tail(&lookup->askers, &asker->node);
    }
    else if (lookup) {
        tdelete(fresh, &lookups.tree, lookup_compare);
    }
    pthread_mutex_unlock(&lookups.lock);

    if (error || lookup != fresh) free(fresh);
    return error;
}

static void
lookup_withdraw(void *argument)
{
    struct asker *asker = argument;

    pthread_mutex_lock(&lookups.lock);
    if (asker->waiting) {
        asker->waiting = false;
        ccan_list_del(&asker->node);
        rb_pool_fulfil(asker->job);
    }
    pthread_mutex_unlock(&lookups.lock);
}

/* Parks the current task until there is an answer, which the caller must release. */
static struct lookup *
lookup_await(const struct question *question, const void *key, const char *service, VALUE name)
{
    struct scheduler *s = current_scheduler();

    for (;;) {
        struct offload offload = {.job.inbox = s->inbox, .scheduler = s, .activity = "lookup", .target = name, .unblock = lookup_withdraw};
        struct asker asker = {.job = &offload.job};

        offload.unblock_data = &asker;
        rb_pool_expect(&offload.job);

        int error = lookup_ask(&asker, question, key, service);
        if (error) offload_refuse(error);

        int state = offload_finish(&offload);
        if (asker.waiting && !state) continue; /* a trap handler has forked, and this is the child */
        if (!state) return asker.lookup;

        lookup_release(asker.lookup);
        rb_jump_tag(state);
    }
}
