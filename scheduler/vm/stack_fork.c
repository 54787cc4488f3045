/* Keeping the tasks' stacks out of a child that will only exec.
 *
 * A process with privileges must not share its memory with a child, so Ruby calls
 * fork there rather than vfork. That copies a page table for each stack. Such a
 * child reads only the heap and the stack that it runs on, so it can do without
 * the others, and it still shares nothing.
 *
 * Any other child needs them all, and any thread may fork, even without the GVL.
 * So they are hidden only between fork's own handlers, which let one fork pass at a time.
 */

#if defined(MADV_DONTFORK) && defined(MADV_DOFORK) && defined(RB_THREAD_LOCAL_SPECIFIER)
static pthread_mutex_t task_fork_lock = PTHREAD_MUTEX_INITIALIZER;

/* While this thread forks to exec, an address in its stack. */
static RB_THREAD_LOCAL_SPECIFIER const char *task_fork_stack;

static void
task_stacks_advise(int advice)
{
    if (!task_fork_stack) return;

    for (const struct fiber_pool_allocation *allocation = task_fiber_pool.allocations; allocation; allocation = allocation->next) {
        char *base = allocation->base;
        size_t size = allocation->count * allocation->stride;

        if ((uintptr_t)task_fork_stack - (uintptr_t)base < size) continue;

        /* The first page is left out, or the kernel would merge neighbouring mappings.
         * Undoing the advice would then have to split them, which can fail. */
        madvise(base + RB_PAGE_SIZE, size - RB_PAGE_SIZE, advice);
    }
}

static void
task_fork_prepare(void)
{
    pthread_mutex_lock(&task_fork_lock);
    task_stacks_advise(MADV_DONTFORK);
}

static void
task_fork_parent(void)
{
    int error = errno;

    task_stacks_advise(MADV_DOFORK);
    pthread_mutex_unlock(&task_fork_lock);
    errno = error;
}

static void
task_fork_child(void)
{
    pthread_mutex_init(&task_fork_lock, NULL);
}

static void
task_fork_initialize(void)
{
    static bool done;

    if (!done) done = pthread_atfork(task_fork_prepare, task_fork_parent, task_fork_child) == 0;
}

rb_pid_t
rb_builtin_scheduler_fork_to_exec(rb_pid_t (*fork)(void))
{
    rb_pid_t pid;
    unsigned int level;

    RB_VM_LOCK_ENTER_LEV(&level); /* for the list of mappings */
    task_fork_stack = __builtin_frame_address(0);
    if ((pid = fork()) == 0) return 0;

    int error = errno;
    task_fork_stack = NULL;
    RB_VM_LOCK_LEAVE_LEV(&level);
    errno = error;
    return pid;
}
#else
# define task_fork_initialize() ((void)0)

rb_pid_t
rb_builtin_scheduler_fork_to_exec(rb_pid_t (*fork)(void))
{
    return fork();
}
#endif
