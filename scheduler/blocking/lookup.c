/* Questions to the system's resolver, each in a worker.
 *
 * Those who ask the same question at nearly the same time form an *inquiry*. It
 * makes a few *lookups*, and the first of those to end answers them all. So a name
 * that gets no answer takes few workers, however many ask, and a lost packet holds
 * up at most one asker, as it would with threads. Nothing is cached.
 *
 * The resolver cannot be interrupted, so an inquiry owns its question and goes on
 * when those who asked have left. Any thread may be here, with or without the GVL.
 */

#include <netdb.h>
#include <search.h>

/* An inquiry is joined only for this long. After that, its packets may be lost. */
#define INQUIRY_OPEN_TIME (100 * RB_HRTIME_PER_MSEC)

/* This many of its askers get a lookup of their own. */
#define INQUIRY_LOOKUPS 2

/* An asker who comes when all others have given up gets one too, up to this many in all. */
#define INQUIRY_LOOKUP_LIMIT 8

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

struct inquiry {
    struct question question;
    const char *key, *service; /* NULL if their size is 0 */
    rb_hrtime_t closing_time;

    /* Under the lock. It is freed when its last lookup ends. */
    struct ccan_list_head askers;
    size_t interested; /* the askers that have not given up */
    unsigned int started, running;
    bool listed;

    uint64_t text[];
};

struct lookup {
    struct pool_job job;
    struct inquiry *inquiry; /* until it has ended */
    size_t references;       /* under the lock */

    int status, error;
    struct addrinfo *addresses;
    struct hostent host, *found_host;
    char *answer;

    uint64_t text[];
};

/* An asker is a task, which waits for `job`; or Happy Eyeballs, whose `answered` is called on the worker. */
struct asker {
    struct ccan_list_node node;
    struct inquiry *inquiry; /* while it is in that list */
    struct lookup *lookup;   /* its answer, which it must release */
    struct pool_job *job;
    void (*answered)(struct asker *);
    void **ticket;           /* if any, points to the asker while it is interested */
};

static struct {
    pthread_mutex_t lock;
    void *tree; /* for tsearch(3): the latest unanswered inquiry for each question */
} lookups = {PTHREAD_MUTEX_INITIALIZER};

static void
lookups_after_fork(void)
{
    pthread_mutex_init(&lookups.lock, NULL);
    lookups.tree = NULL;
}

static int
inquiry_compare(const void *a, const void *b)
{
    const struct inquiry *first = a, *second = b;
    int order = memcmp(&first->question, &second->question, sizeof(first->question));

    return order ? order : memcmp(first->text, second->text, first->question.key_size + first->question.service_size);
}

static struct inquiry *
inquiry_new(const struct question *question, const void *key, const char *service)
{
    struct inquiry *inquiry = calloc(1, sizeof(*inquiry) + question->key_size + question->service_size);

    if (!inquiry) return NULL;

    memcpy(&inquiry->question, question, sizeof(*question));
    if (question->key_size) inquiry->key = memcpy(inquiry->text, key, question->key_size);
    if (question->service_size) inquiry->service = memcpy((char *)inquiry->text + question->key_size, service, question->service_size);
    ccan_list_head_init(&inquiry->askers);
    return inquiry;
}

/* Needs the lock. Returns the open inquiry for that question, which may be `fresh`; or NULL. */
static struct inquiry *
inquiry_find(struct inquiry *fresh)
{
    struct inquiry **found = tsearch(fresh, &lookups.tree, inquiry_compare);
    rb_hrtime_t now = rb_hrtime_now();

    if (!found) return NULL;
    if (*found != fresh && now < (*found)->closing_time) return *found;

    (*found)->listed = false;
    *found = fresh; /* they compare equal */
    fresh->listed = true;
    fresh->closing_time = now + INQUIRY_OPEN_TIME;
    return fresh;
}

/* Needs the lock. */
static void
inquiry_close(struct inquiry *inquiry)
{
    if (inquiry->listed) tdelete(inquiry, &lookups.tree, inquiry_compare);
    inquiry->listed = false;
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
    struct inquiry *inquiry = lookup->inquiry;

    errno = 0;
    inquiry->question.ask(lookup);
    lookup->error = errno;

    pthread_mutex_lock(&lookups.lock);
    inquiry_close(inquiry);
    for (struct asker *asker; (asker = ccan_list_pop(&inquiry->askers, struct asker, node)) != NULL;) {
        asker->inquiry = NULL;
        asker->lookup = lookup;
        lookup->references++;
        if (asker->job) {
            rb_pool_fulfil(asker->job);
            continue;
        }
        *asker->ticket = NULL;
        pthread_mutex_unlock(&lookups.lock);
        asker->answered(asker);
        pthread_mutex_lock(&lookups.lock);
    }
    bool last = --inquiry->running == 0;
    pthread_mutex_unlock(&lookups.lock);

    if (last) free(inquiry);
    lookup_release(lookup);
    return NULL;
}

/* A child forked in the middle of a lookup would find the resolver's locks taken. */
static void *
lookup_run(void *lookup)
{
    return rb_thread_prevent_fork(lookup_answer, lookup);
}

/* Needs the lock. Returns 0 or an errno. */
static int
lookup_start(struct inquiry *inquiry)
{
    struct lookup *lookup = calloc(1, sizeof(*lookup) + inquiry->question.answer_size);

    if (!lookup) return ENOMEM;

    lookup->job = (struct pool_job){.function = lookup_run, .data = lookup, .detached = true};
    lookup->inquiry = inquiry;
    lookup->answer = (char *)lookup->text;
    lookup->references = 1; /* the worker's */

    int error = rb_pool_submit(&lookup->job);
    if (error) {
        free(lookup);
        return error;
    }
    inquiry->started++;
    inquiry->running++;
    return 0;
}

/* Returns 0 or an errno. */
static int
lookup_ask(struct asker *asker, const struct question *question, const void *key, const char *service)
{
    struct inquiry *fresh = inquiry_new(question, key, service);
    int error = ENOMEM;

    if (!fresh) return error;

    pthread_mutex_lock(&lookups.lock);
    struct inquiry *inquiry = inquiry_find(fresh);

    if (inquiry && inquiry->started < (inquiry->interested ? INQUIRY_LOOKUPS : INQUIRY_LOOKUP_LIMIT)) error = lookup_start(inquiry);

    /* One worker will do if there is no other. */
    if (inquiry && inquiry->running) {
        error = 0;
        asker->inquiry = inquiry;
        if (asker->ticket) *asker->ticket = asker;
        inquiry->interested++;
        ccan_list_add_tail(&inquiry->askers, &asker->node);
    }
    else {
        inquiry_close(fresh);
    }
    pthread_mutex_unlock(&lookups.lock);

    if (error || inquiry != fresh) free(fresh);
    return error;
}

/* A task gives up waiting. */
static void
lookup_withdraw(void *argument)
{
    struct asker *asker = argument;

    pthread_mutex_lock(&lookups.lock);
    if (asker->inquiry) {
        asker->inquiry->interested--;
        asker->inquiry = NULL;
        ccan_list_del(&asker->node);
        rb_pool_fulfil(asker->job);
    }
    pthread_mutex_unlock(&lookups.lock);
}

/* Happy Eyeballs gives up waiting. Its `answered` is still called, since that frees its memory. */
void
rb_builtin_scheduler_leave_lookup(void **ticket)
{
    pthread_mutex_lock(&lookups.lock);
    const struct asker *asker = *ticket;

    if (asker) asker->inquiry->interested--;
    *ticket = NULL;
    pthread_mutex_unlock(&lookups.lock);
}

/* Parks the current task until there is an answer, which the caller must release. */
static struct lookup *
lookup_await(const struct question *question, const void *key, const char *service, VALUE name)
{
    struct scheduler *s = current_scheduler();

    for (;;) {
        struct offload offload = {.scheduler = s, .activity = "lookup", .target = name, .unblock = lookup_withdraw};
        struct asker asker = {.job = &offload.job};

        offload.unblock_data = &asker;
        offload_expect(&offload);

        int error = lookup_ask(&asker, question, key, service);
        if (error) offload_refuse(error);

        int state = offload_finish(&offload);
        if (!asker.lookup && !state) continue; /* a trap handler has forked, and this is the child */
        if (!state) return asker.lookup;

        if (asker.lookup) lookup_release(asker.lookup);
        rb_jump_tag(state);
    }
}

static void
Init_scheduler_lookups(void)
{
    static const struct module module = {.after_fork = lookups_after_fork};

    module_attach(&module);
}
