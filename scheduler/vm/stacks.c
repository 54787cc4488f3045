/* The pool of the tasks' stacks. These are as large as a thread's. They cost
 * address space, and memory only as far as they are used. */

/* The scheduler trims spare stacks as time passes, so the pool may keep many. */
#define TASK_WARM_STACKS 16384

/* After MADV_FREE, a burst's stacks would still count as resident (madvise(2)). */
#ifdef __linux__
# define TASK_STACK_ADVICE MADV_DONTNEED
#else
# define TASK_STACK_ADVICE 0
#endif

/* The fewest spare stacks that there have been since the scheduler last asked. */
static size_t task_stacks_low_water;
static bool task_stacks_trimmed;

/* Room for our own frames, so that a task's block has as much stack as a thread's. */
#define TASK_STACK_ALLOWANCE ((size_t)16 * 1024)

/* Stacks are mapped and unmapped this many at a time, at most. */
#define TASK_STACKS_PER_MAPPING 128

/* Under a limit on address space, the heap must keep some room. */
#define TASK_HEAP_RESERVE ((size_t)64 * 1024 * 1024)

/* The RUBY_FIBER_* variables decide if they are set. */
static void
task_stack_sizes(const rb_vm_t *vm, size_t *vm_stack, size_t *machine_stack)
{
    if (!getenv("RUBY_FIBER_VM_STACK_SIZE")) *vm_stack = vm->default_params.thread_vm_stack_size;
    if (!getenv("RUBY_FIBER_MACHINE_STACK_SIZE")) *machine_stack = vm->default_params.thread_machine_stack_size + TASK_STACK_ALLOWANCE;
}

static bool
task_address_space_p(size_t size)
{
    void *probe = mmap(NULL, size, PROT_NONE, FIBER_STACK_FLAGS, -1, 0);

    if (probe == MAP_FAILED) return false;
    munmap(probe, size);
    return true;
}

static void
task_pool_expand(void)
{
    size_t count = task_fiber_pool.count < TASK_STACKS_PER_MAPPING ? task_fiber_pool.count : TASK_STACKS_PER_MAPPING;
    size_t stride = task_fiber_pool.size + RB_PAGE_SIZE;

    while (count > 1 && !task_address_space_p(count * stride + TASK_HEAP_RESERVE)) count /= 2;
    if (count == 1 && !task_address_space_p(stride + TASK_HEAP_RESERVE)) {
        rb_raise(rb_eFiberError, "can't alloc machine stack to fiber: no address space for another %"PRIuSIZE" bytes beside %"PRIuSIZE" stacks"
                 " (RUBY_FIBER_VM_STACK_SIZE and RUBY_FIBER_MACHINE_STACK_SIZE make them smaller)", stride, task_fiber_pool.count);
    }

    const struct fiber_pool_allocation *allocation = fiber_pool_expand(&task_fiber_pool, count < 2 ? 2 : count);
#ifdef MADV_NOHUGEPAGE
    /* One touch could cost 2 MiB. MAP_STACK says this only since Linux 6.7 (mmap(2)). */
    madvise(allocation->base, allocation->count * allocation->stride, MADV_NOHUGEPAGE);
#else
    (void)allocation;
#endif
}

static void
task_pool_initialize(const rb_vm_t *vm)
{
    size_t vm_stack = vm->default_params.fiber_vm_stack_size, machine_stack = vm->default_params.fiber_machine_stack_size;

    task_stack_sizes(vm, &vm_stack, &machine_stack);
    fiber_pool_initialize(&task_fiber_pool, vm_stack + machine_stack, FIBER_POOL_INITIAL_SIZE, vm_stack);
    task_fiber_pool.free_stacks = shared_fiber_pool.free_stacks;
    task_fork_initialize();
}

static void
task_pool_provide(const rb_vm_t *vm)
{
    RB_VM_LOCK_ENTER();
    if (!task_fiber_pool.count) task_pool_initialize(vm);
    if (!task_fiber_pool.warm && !task_fiber_pool.vacancies) task_pool_expand();
    RB_VM_LOCK_LEAVE();
}

void
rb_fiber_task_release_stack(rb_execution_context_t *ec)
{
#ifndef COROUTINE_PTHREAD_CONTEXT
    fiber_stack_release_with(fiber_of_context(ec), TASK_WARM_STACKS, TASK_STACK_ADVICE);
#endif
}

/* How many stacks could be trimmed: all that are spare, or only those that no
 * fiber has needed since this was last asked. */
size_t
rb_fiber_task_spare_stacks(bool unused_lately)
{
    size_t count = task_fiber_pool.warm_count;

    if (unused_lately) {
        if (task_stacks_low_water < count) count = task_stacks_low_water;
        task_stacks_low_water = task_fiber_pool.warm_count;
    }
    return count > FIBER_POOL_INITIAL_SIZE ? count - FIBER_POOL_INITIAL_SIZE : 0;
}

/* Gives the memory of up to `count` spare stacks back. */
void
rb_fiber_task_trim_stacks(size_t count)
{
    RB_VM_LOCK_ENTER();
    while (count-- && task_fiber_pool.warm_count > FIBER_POOL_INITIAL_SIZE) {
        fiber_pool_stack_release(fiber_pool_warm_pop(&task_fiber_pool), 0, TASK_STACK_ADVICE);
        task_stacks_trimmed = true;
    }
    RB_VM_LOCK_LEAVE();
}

/* Mappings that have left the pool, and are still to be unmapped. */
static struct fiber_pool_allocation *task_doomed_mappings;

/* Only for task_pool_shrink, which marks each vacant stack by clearing its `current`. */
static bool
task_mapping_vacant_p(const struct fiber_pool_allocation *allocation)
{
    for (size_t i = 0; i < allocation->count; i++) {
        if (allocation->vacancies[i].stack.current) return false;
    }
    return true;
}

/* Takes the mappings that hold no stack in use out of the pool, all but the first. */
static void
task_pool_shrink(void)
{
    for (struct fiber_pool_vacancy *vacancy = task_fiber_pool.vacancies; vacancy; vacancy = vacancy->next) vacancy->stack.current = NULL;
    task_fiber_pool.vacancies = NULL;

    for (struct fiber_pool_allocation **link = &task_fiber_pool.allocations, *allocation; (allocation = *link) != NULL;) {
        if (allocation->next && task_mapping_vacant_p(allocation)) {
            *link = allocation->next;
            task_fiber_pool.count -= allocation->count;
            allocation->next = task_doomed_mappings;
            task_doomed_mappings = allocation;
            continue;
        }

        for (size_t i = 0; i < allocation->count; i++) {
            struct fiber_pool_vacancy *vacancy = &allocation->vacancies[i];

            if (vacancy->stack.current) continue;
            fiber_pool_stack_reset(&vacancy->stack);
            task_fiber_pool.vacancies = fiber_pool_vacancy_push(vacancy, task_fiber_pool.vacancies);
        }
        link = &allocation->next;
    }
}

/* Giving a stack's pages back leaves its address space and its page table. This
 * frees one mapping's worth, and returns false if there was none. */
bool
rb_fiber_task_unmap_stacks(void)
{
    struct fiber_pool_allocation *allocation;

    RB_VM_LOCK_ENTER();
    if (task_stacks_trimmed && !task_doomed_mappings) {
        task_stacks_trimmed = false;
        task_pool_shrink();
    }
    if ((allocation = task_doomed_mappings) != NULL) task_doomed_mappings = allocation->next;
    RB_VM_LOCK_LEAVE();
    if (!allocation) return false;

    asan_unpoison_memory_region(allocation->base, allocation->count * allocation->stride, false);
    munmap(allocation->base, allocation->count * allocation->stride);
    ruby_xfree(allocation);
    return true;
}
