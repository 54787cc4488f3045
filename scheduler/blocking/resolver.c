/* getaddrinfo and its kin, for ext/socket and the address_resolve hook. */

static void
resolver_ask_addresses(struct lookup *lookup)
{
    const struct inquiry *inquiry = lookup->inquiry;
    const struct question *question = &inquiry->question;
    struct addrinfo hints = {.ai_family = question->family, .ai_socktype = question->socket_type, .ai_protocol = question->protocol, .ai_flags = question->flags};

    lookup->status = getaddrinfo(inquiry->key, inquiry->service, &hints, &lookup->addresses);
#ifdef __linux__
    /* nss-mdns reports an unknown name in this way ([ruby-list:49420]). */
    if (lookup->status == EAI_SYSTEM && errno == ENOENT) lookup->status = EAI_NONAME;
#endif
}

static void
resolver_pose(struct question *question, const char *node, const char *service, const struct addrinfo *hints)
{
    memset(question, 0, sizeof(*question));
    question->ask = resolver_ask_addresses;
    question->family = hints->ai_family;
    question->socket_type = hints->ai_socktype;
    question->protocol = hints->ai_protocol;
    question->flags = hints->ai_flags;
    question->key_size = node ? strlen(node) + 1 : 0;
    question->service_size = service ? strlen(service) + 1 : 0;
}

struct address_copy {
    struct addrinfo info;
    struct sockaddr_storage address;
};

/* Each asker needs a list of its own, and only getaddrinfo can make one for
 * freeaddrinfo. So this is one block, for free(3). Returns 0 or EAI_MEMORY. */
static int
addresses_copy(const struct addrinfo *list, struct addrinfo **result)
{
    size_t count = 1, name_size = list->ai_canonname ? strlen(list->ai_canonname) + 1 : 0;

    for (const struct addrinfo *entry = list->ai_next; entry; entry = entry->ai_next) count++;

    struct address_copy *copies = malloc(count * sizeof(*copies) + name_size);
    if (!copies) return EAI_MEMORY;

    /* The first has the name (getaddrinfo(3)). musl repeats it in the others. */
    char *name = name_size ? memcpy(copies + count, list->ai_canonname, name_size) : NULL;

    for (struct address_copy *copy = copies; list; list = list->ai_next, copy++) {
        copy->info = *list;
        copy->info.ai_addr = memcpy(&copy->address, list->ai_addr, list->ai_addrlen);
        copy->info.ai_canonname = list->ai_canonname ? name : NULL;
        copy->info.ai_next = list->ai_next ? &copy[1].info : NULL;
    }
    *result = &copies->info;
    return 0;
}

/* Answers at once for a numeric address. Returns false if the name needs a lookup. */
static bool
resolver_parse(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **result, int *status)
{
    struct addrinfo numeric = *hints, *addresses;
    bool certain = !node || hints->ai_flags & AI_NUMERICHOST;

    if (!certain && !ISDIGIT(node[0]) && !strchr(node, ':')) return false;

    if (!certain) numeric.ai_flags |= AI_NUMERICHOST;
    if ((*status = getaddrinfo(node, service, &numeric, &addresses)) != 0) return certain;

    *status = addresses_copy(addresses, result);
    freeaddrinfo(addresses);
    return true;
}

/* Releases it, and returns its EAI_* status with errno set. */
static int
resolver_conclude(struct lookup *lookup)
{
    int status = lookup->status, error = lookup->error;

    lookup_release(lookup);
    errno = error;
    return status;
}

int
rb_builtin_scheduler_getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **result)
{
    struct question question;
    int status;

    if (resolver_parse(node, service, hints, result, &status)) return status;

    resolver_pose(&question, node, service, hints);
    struct lookup *lookup = lookup_await(&question, node, service, rb_str_new_cstr(node));
    int copy_status = lookup->status ? 0 : addresses_copy(lookup->addresses, result);

    status = resolver_conclude(lookup);
    return status ? status : copy_status;
}

static void
resolver_ask_name(struct lookup *lookup)
{
    const struct inquiry *inquiry = lookup->inquiry;
    const struct question *question = &inquiry->question;
    size_t service_size = question->service_room, host_size = question->answer_size - service_size;

    lookup->status = getnameinfo((const struct sockaddr *)inquiry->key, (socklen_t)question->key_size, lookup->answer, (socklen_t)host_size,
                                 service_size ? lookup->answer + host_size : NULL, (socklen_t)service_size, question->flags);
}

int
rb_builtin_scheduler_getnameinfo(const struct sockaddr *address, size_t address_size,
                                 char *host, size_t host_size, char *service, size_t service_size, int flags)
{
    struct question question;

    if (!host || flags & NI_NUMERICHOST || address_size > sizeof(struct sockaddr_storage)) {
        return getnameinfo(address, (socklen_t)address_size, host, (socklen_t)host_size, service, (socklen_t)service_size, flags);
    }

    if (!service) service_size = 0;
    memset(&question, 0, sizeof(question));
    question.ask = resolver_ask_name;
    question.flags = flags;
    question.key_size = address_size;
    question.answer_size = host_size + service_size;
    question.service_room = service_size;

    struct lookup *lookup = lookup_await(&question, address, NULL, Qnil);
    memcpy(host, lookup->answer, host_size);
    if (service_size) memcpy(service, lookup->answer + host_size, service_size);
    return resolver_conclude(lookup);
}

#if defined(__linux__) || defined(__FreeBSD__)
#define HOST_ENTRY_SIZE ((size_t)64 * 1024)

static void
resolver_ask_host(struct lookup *lookup)
{
    const struct inquiry *inquiry = lookup->inquiry;
    const struct question *question = &inquiry->question;

    if (question->family == AF_UNSPEC) {
        gethostbyname_r(inquiry->key, &lookup->host, lookup->answer, question->answer_size, &lookup->found_host, &lookup->status);
    }
    else {
        gethostbyaddr_r(inquiry->key, (socklen_t)question->key_size, question->family,
                        &lookup->host, lookup->answer, question->answer_size, &lookup->found_host, &lookup->status);
    }
}

static void
resolver_release_host(void *lookup)
{
    lookup_release(lookup);
}

/* gethostbyname if `family` is AF_UNSPEC, or else gethostbyaddr. The entry lives as long as `*keeper`. */
struct hostent *
rb_builtin_scheduler_gethost(const char *key, size_t size, int family, VALUE *keeper)
{
    static const rb_data_type_t keeper_type = {"host entry", {NULL, resolver_release_host,}, 0, 0, RUBY_TYPED_WB_PROTECTED};
    struct question question;

    memset(&question, 0, sizeof(question));
    question.ask = resolver_ask_host;
    question.family = family;
    question.key_size = size + (family == AF_UNSPEC);
    question.answer_size = HOST_ENTRY_SIZE;

    *keeper = TypedData_Wrap_Struct(0, &keeper_type, NULL);
    struct lookup *lookup = RTYPEDDATA_DATA(*keeper) = lookup_await(&question, key, NULL, Qnil);
    h_errno = lookup->status;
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

/* Happy Eyeballs, which does its own waiting. */
struct async_asker {
    struct asker asker;
    struct addrinfo **result;
    int *status;
    void *(*done)(void *);
    void *data;
};

static void
async_asker_answered(struct asker *asker)
{
    struct async_asker *request = (struct async_asker *)asker;
    const struct lookup *lookup = asker->lookup;
    sigset_t mask;

    *request->status = lookup->status ? lookup->status : addresses_copy(lookup->addresses, request->result);

    /* `done` expects a thread of its own, and changes its signal mask. */
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    request->done(request->data);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);

    lookup_release(asker->lookup);
    free(request);
}

int
rb_builtin_scheduler_start_lookup(const char *node, const char *service, const struct addrinfo *hints,
                                  struct addrinfo **result, int *status, void *(*done)(void *), void *data, void **ticket)
{
    struct async_asker *request = malloc(sizeof(*request));
    struct question question;

    if (!request) return ENOMEM;

    *request = (struct async_asker){{.answered = async_asker_answered, .ticket = ticket}, result, status, done, data};
    resolver_pose(&question, node, service, hints);
    offload_count(current_scheduler());

    int error = lookup_ask(&request->asker, &question, node, service);
    if (error) free(request);
    return error;
}

/* Whether ext/socket may bring its questions here, rather than to an override of address_resolve. */
bool
rb_builtin_scheduler_resolves_p(void)
{
    return !override_applies_p(current_scheduler(), HOOK_ADDRESS_RESOLVE);
}

/* The hook itself. */
static VALUE
resolver_from_hook(VALUE hostname)
{
    const struct addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
    struct addrinfo *addresses;

    if (rb_builtin_scheduler_getaddrinfo(StringValueCStr(hostname), NULL, &hints, &addresses) != 0) return Qnil;

    VALUE list = rb_ary_new();
    for (const struct addrinfo *entry = addresses; entry; entry = entry->ai_next) {
        char text[NI_MAXHOST];

        if (getnameinfo(entry->ai_addr, entry->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST) == 0) rb_ary_push(list, rb_usascii_str_new_cstr(text));
    }
    free(addresses);
    RB_GC_GUARD(hostname);
    return rb_funcall(list, rb_intern("uniq"), 0);
}
