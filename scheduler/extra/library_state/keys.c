/* Finding out, as an extension is loaded, what it keeps for each native thread.
 *
 * Its keys are the pthread keys that were made while it was loading. They follow the task
 * only if the extension's own file calls pthread_getspecific, which leaves out those that
 * merely start OpenSSL. And that file must have no thread-local variables: those cannot
 * follow a task, and its keys might point to them.
 */

#include <dlfcn.h>

#ifdef __APPLE__
#include <mach-o/loader.h>

/* On macOS we do not read the file's imports, so OpenSSL is left out by name. */
static bool
library_keyed_p(void *handle, const char *path)
{
    const char *base = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    char name[NAME_MAX + sizeof("Init_")];
    Dl_info info;

    snprintf(name, sizeof(name), "Init_%.*s", (int)strcspn(base, "."), base);
    if (!dladdr(dlsym(handle, name), &info) || dlsym(handle, "OPENSSL_init_crypto")) return false;
    return !(((const struct mach_header *)info.dli_fbase)->flags & MH_HAS_TLV_DESCRIPTORS);
}
#else
#include <link.h>

#if SIZEOF_VOIDP == 8
typedef Elf64_Dyn library_entry_t;
#else
typedef Elf32_Dyn library_entry_t;
#endif

struct library_search {
    const char *path;
    bool keyed;
};

static bool
library_mentions_p(uintptr_t base, const library_entry_t *entry, const char *symbol)
{
    uintptr_t names = 0, size = 0;

    for (; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
        if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
    }
    if (names < base) names += base; /* only glibc has done that already */
    return memmem((const void *)names, size, symbol, strlen(symbol) + 1);
}

static int
library_examine(struct dl_phdr_info *file, size_t size, void *argument)
{
    struct library_search *search = argument;
    bool reads_keys = false, has_variables = false;

    if (!file->dlpi_name || strcmp(file->dlpi_name, search->path) != 0) return 0;

    for (size_t i = 0; i < file->dlpi_phnum; i++) {
        const void *start = (const void *)(file->dlpi_addr + file->dlpi_phdr[i].p_vaddr);

        if (file->dlpi_phdr[i].p_type == PT_TLS) has_variables = true;
        if (file->dlpi_phdr[i].p_type == PT_DYNAMIC) reads_keys = library_mentions_p(file->dlpi_addr, start, "pthread_getspecific");
    }
    search->keyed = reads_keys && !has_variables;
    return 1;
}

static bool
library_keyed_p(void *handle, const char *path)
{
    struct library_search search = {path};

    dl_iterate_phdr(library_examine, &search);
    return search.keyed;
}
#endif

static void
library_slot_add(struct library_slot slot)
{
    for (rb_atomic_t i = 0; i < library_slot_count; i++) {
        if (library_slots[i].variable == slot.variable && library_slots[i].key == slot.key) return;
    }
    if (library_slot_count == MOST_LIBRARY_SLOTS) return;

    library_slots[library_slot_count] = slot;
    RUBY_ATOMIC_INC(library_slot_count);

    const rb_thread_t *th;
    VM_EACH_THREAD(th) {
        if (vm_scheduler(th)) library_observe(vm_scheduler(th));
    }
}

/* Before 2.14, libxml2 has no key on the thread that started it, but these variables. */
static void
library_add_libxml2(void *handle)
{
    static const char *const names[] = {
        "xmlStructuredError", "xmlStructuredErrorContext", "xmlGenericError", "xmlGenericErrorContext", "xmlTreeIndentString",
    };

    for (int i = 0; i < numberof(names); i++) {
        void **variable = dlsym(handle, names[i]);

        if (variable) library_slot_add((struct library_slot){.variable = variable, .thread = pthread_self(), .initial = *variable});
    }
}

#define KEYS_FORESEEN 8
#define MOST_KEYS 1024 /* glibc's limit, which is the highest */

/* The keys that would be made next, in order. Each system gives out the first that is free. */
static int
library_foresee_keys(pthread_key_t *keys, int wanted)
{
    int count = 0;

    while (count < wanted && pthread_key_create(&keys[count], NULL) == 0) count++;
    for (int i = 0; i < count; i++) pthread_key_delete(keys[i]);
    return count;
}

void *
rb_builtin_scheduler_load_extension(void *(*load)(const char *), const char *path)
{
    /* An extension may load others, whose keys are not its own. So each key has the number of the last load that made it. */
    static unsigned int loads, makers[MOST_KEYS];
    unsigned int number = ++loads;
    pthread_key_t before[KEYS_FORESEEN], first, next;

    /* musl goes on from the last key that it has given out, hence the second look. */
    int count = library_foresee_keys(before, KEYS_FORESEEN);
    bool foreseen = count && library_foresee_keys(&first, 1);

    void *handle = load(path);

    if (!foreseen || !library_foresee_keys(&next, 1) || next <= first) return handle;

    /* libxml2's keys count even if it is a shared library, outside the extension's own file. */
    bool libxml2 = dlsym(handle, "xmlSetStructuredErrorFunc");

    if (libxml2) library_add_libxml2(handle);

    bool keyed = libxml2 || library_keyed_p(handle, path);

    for (pthread_key_t key = first; key < next && key < MOST_KEYS; key++) {
        bool was_free = key > before[count - 1];

        for (int i = 0; i < count; i++) was_free |= key == before[i];
        if (!was_free || makers[key] > number) continue;

        makers[key] = number;
        if (keyed) library_slot_add((struct library_slot){.key = key});
    }
    return handle;
}
