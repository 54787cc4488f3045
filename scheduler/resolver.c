/* Name lookups, by the system's resolver in a worker. It cannot be
 * interrupted, so a lookup owns copies of its arguments and can be left behind. */

#include <netdb.h>

struct lookup {
    struct job job;
    void *(*function)(void *);
    int status;

    /* getaddrinfo */
    char *node, *service;
    struct addrinfo hints, *addresses;

    /* getnameinfo, which fills `node` and `service` */
    struct sockaddr_storage address;
    size_t address_size, node_size, service_size;
    int flags;

    /* gethostbyname and gethostbyaddr, which take `node` and fill `service` */
    struct hostent host, *found_host;

    char text[];
};

static void
lookup_free(struct job *job)
{
    struct lookup *lookup = (struct lookup *)job;

    if (lookup->addresses) freeaddrinfo(lookup->addresses);
    free(lookup);
}

/* A child forked in the middle of a lookup would find the resolver's locks taken. */
static void *
lookup_run(void *argument)
{
    struct lookup *lookup = argument;

    return rb_thread_prevent_fork(lookup->function, lookup);
}

/* A name whose server does not answer must leave workers for the others. So must
 * its IPv6 address, for its IPv4 one. */
static struct gate *
lookup_group(const void *key, size_t size, int family)
{
    return pool_group(rb_memhash(key, (long)size) + family);
}

static struct lookup *
lookup_new(void *(*function)(void *), size_t node_size, size_t service_size)
{
    struct lookup *lookup = calloc(1, sizeof(*lookup) + node_size + service_size);

    if (!lookup) rb_memerror();

    lookup->job = (struct job){.lane = LANE_LOOKUP, .function = lookup_run, .data = lookup, .discard = lookup_free, .scheduler = current_scheduler()};
    lookup->function = function;
    lookup->node = node_size ? lookup->text : NULL;
    lookup->service = service_size ? lookup->text + node_size : NULL;
    lookup->node_size = node_size;
    lookup->service_size = service_size;
    return lookup;
}

/* Returns the EAI_* status, with errno set. If this raises, the lookup is freed. */
static int
lookup_perform(struct lookup *lookup, VALUE name)
{
    struct offload offload = {.scheduler = lookup->job.scheduler, .job = &lookup->job, .kind = WAIT_LOOKUP, .target = name};

    if ((errno = pool_submit(&lookup->job)) != 0) return EAI_SYSTEM;

    int state = offload_finish(&offload);
    if (state) rb_jump_tag(state);

    errno = lookup->job.error;
    return lookup->status;
}

static void *
lookup_addresses(void *argument)
{
    struct lookup *lookup = argument;

    lookup->status = getaddrinfo(lookup->node, lookup->service, &lookup->hints, &lookup->addresses);
#ifdef __linux__
    /* As ext/socket has it: nss-mdns reports an unknown name in this way. */
    if (lookup->status == EAI_SYSTEM && errno == ENOENT) lookup->status = EAI_NONAME;
#endif
    return NULL;
}

static void *
lookup_name(void *argument)
{
    struct lookup *lookup = argument;

    lookup->status = getnameinfo((struct sockaddr *)&lookup->address, (socklen_t)lookup->address_size,
                                 lookup->node, (socklen_t)lookup->node_size,
                                 lookup->service, (socklen_t)lookup->service_size, lookup->flags);
    return NULL;
}

int
rb_builtin_scheduler_getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **result)
{
    if (!node || hints->ai_flags & AI_NUMERICHOST) return getaddrinfo(node, service, hints, result);

    if (ISDIGIT(node[0]) || strchr(node, ':')) {
        struct addrinfo numeric = *hints;

        numeric.ai_flags |= AI_NUMERICHOST;
        if (getaddrinfo(node, service, &numeric, result) == 0) return 0;
    }

    VALUE name = rb_str_new_cstr(node);
    struct lookup *lookup = lookup_new(lookup_addresses, strlen(node) + 1, service ? strlen(service) + 1 : 0);

    memcpy(lookup->node, node, lookup->node_size);
    if (service) memcpy(lookup->service, service, lookup->service_size);
    lookup->hints = *hints;
    lookup->job.group = lookup_group(node, strlen(node), hints->ai_family);

    int status = lookup_perform(lookup, name), error = errno;
    *result = lookup->addresses;
    free(lookup);
    errno = error;
    return status;
}

int
rb_builtin_scheduler_getnameinfo(const struct sockaddr *address, size_t address_size,
                                 char *host, size_t host_size, char *service, size_t service_size, int flags)
{
    if (!host || flags & NI_NUMERICHOST || address_size > sizeof(struct sockaddr_storage)) {
        return getnameinfo(address, (socklen_t)address_size, host, (socklen_t)host_size, service, (socklen_t)service_size, flags);
    }

    struct lookup *lookup = lookup_new(lookup_name, host_size, service ? service_size : 0);

    memcpy(&lookup->address, address, address_size);
    lookup->address_size = address_size;
    lookup->flags = flags;
    lookup->job.group = lookup_group("", 0, address->sa_family);

    int status = lookup_perform(lookup, Qnil), error = errno;
    if (lookup->node) memcpy(host, lookup->node, host_size);
    if (lookup->service) memcpy(service, lookup->service, service_size);
    free(lookup);
    errno = error;
    return status;
}

#if defined(__linux__) || defined(__FreeBSD__)
#define HOST_ENTRY_SIZE ((size_t)64 * 1024)

static void *
lookup_host(void *argument)
{
    struct lookup *lookup = argument;
    int family = lookup->hints.ai_family;

    if (family == AF_UNSPEC) {
        gethostbyname_r(lookup->node, &lookup->host, lookup->service, lookup->service_size, &lookup->found_host, &lookup->status);
    }
    else {
        gethostbyaddr_r(lookup->node, (socklen_t)lookup->address_size, family,
                        &lookup->host, lookup->service, lookup->service_size, &lookup->found_host, &lookup->status);
    }
    return NULL;
}

/* gethostbyname if `family` is AF_UNSPEC, or else gethostbyaddr. The entry lives as long as `*keeper`. */
struct hostent *
rb_builtin_scheduler_gethost(const char *key, size_t size, int family, VALUE *keeper)
{
    static const rb_data_type_t lookup_type = {"host entry", {NULL, free,}, 0, 0, RUBY_TYPED_FREE_IMMEDIATELY | RUBY_TYPED_WB_PROTECTED};

    *keeper = TypedData_Wrap_Struct(0, &lookup_type, NULL);

    struct lookup *lookup = lookup_new(lookup_host, (size / sizeof(void *) + 1) * sizeof(void *), HOST_ENTRY_SIZE);
    memcpy(lookup->node, key, size);
    lookup->address_size = size;
    lookup->hints.ai_family = family;
    lookup->job.group = lookup_group(key, size, family);

    h_errno = lookup_perform(lookup, Qnil);
    RTYPEDDATA_DATA(*keeper) = lookup;
    return lookup->found_host;
}
#else
/* These systems have no reentrant versions. */
struct hostent *
rb_builtin_scheduler_gethost(const char *key, size_t size, int family, VALUE *keeper)
{
    return family == AF_UNSPEC ? gethostbyname(key) : gethostbyaddr(key, (socklen_t)size, family);
}
#endif

static void
lookup_free_job(struct job *job)
{
    free(job);
}

/* For a lookup that reports its own result. Returns 0 or an errno. */
int
rb_builtin_scheduler_start_lookup(const char *node, int family, void *(*function)(void *), void *data)
{
    struct job *job = malloc(sizeof(*job));

    if (!job) return ENOMEM;

    *job = (struct job){.lane = LANE_LOOKUP, .function = function, .data = data, .discard = lookup_free_job};
    job->group = lookup_group(node ? node : "", node ? strlen(node) : 0, family);
    current_scheduler()->stats.offloads++;

    int error = pool_submit(job);
    if (error) free(job);
    return error;
}

static VALUE
lookup_list_addresses(VALUE addresses)
{
    VALUE list = rb_ary_new();

    for (const struct addrinfo *entry = (struct addrinfo *)addresses; entry; entry = entry->ai_next) {
        char text[NI_MAXHOST];

        if (getnameinfo(entry->ai_addr, entry->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST) != 0) continue;

        VALUE address = rb_usascii_str_new_cstr(text);
        if (!RTEST(rb_ary_includes(list, address))) rb_ary_push(list, address);
    }
    return list;
}

static VALUE
lookup_free_addresses(VALUE addresses)
{
    freeaddrinfo((struct addrinfo *)addresses);
    return Qnil;
}

/*
 *  call-seq:
 *    address_resolve(hostname) -> array or nil
 *
 *  Returns the addresses of +hostname+ as strings, in the order that the
 *  system's resolver gives them, or +nil+ if it has none.
 */
static VALUE
scheduler_address_resolve(VALUE self, VALUE hostname)
{
    const struct addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
    const char *node = StringValueCStr(hostname);
    struct addrinfo *addresses;

    own_scheduler(self);
    if (rb_builtin_scheduler_getaddrinfo(node, NULL, &hints, &addresses) != 0) return Qnil;

    RB_GC_GUARD(hostname);
    return rb_ensure(lookup_list_addresses, (VALUE)addresses, lookup_free_addresses, (VALUE)addresses);
}
