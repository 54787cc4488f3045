/* A task's stacks are as large as a thread's. They cost address space, and
 * memory only as far as they are used. */

/* The frames below a task's block, and the tail of a wait above it, are ours. */
#define TASK_STACK_ALLOWANCE ((size_t)16 * 1024)

/* The pool never unmaps a stack, so under a limit it must leave the heap room. */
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
    size_t count = task_fiber_pool.count < FIBER_POOL_ALLOCATION_MAXIMUM_SIZE ? task_fiber_pool.count : FIBER_POOL_ALLOCATION_MAXIMUM_SIZE;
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
