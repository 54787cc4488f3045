#ifndef SCHEDULER_PREFETCH_VM_H
#define SCHEDULER_PREFETCH_VM_H
/* With thousands of fibers, most of a switch would be spent waiting for memory. */

#include "scheduler/vm/vm.h"

#define CACHE_LINE 64

void rb_fiber_task_prefetch(const rb_execution_context_t *next, const rb_execution_context_t *later);

/* Asks the CPU for memory that will be needed soon. Any address will do. */
static inline void
prefetch(const void *start, size_t size)
{
#ifdef __GNUC__
    for (size_t offset = 0; offset < size; offset += CACHE_LINE) __builtin_prefetch((const char *)start + offset);
    __builtin_prefetch((const char *)start + size - 1);
    __asm__ volatile(""); /* or GCC drops each call of a function that only prefetches */
#endif
}

/* The members of `*pointer` from `first` to `last`. */
#define PREFETCH_MEMBERS(pointer, first, last) \
    prefetch(&(pointer)->first, (const char *)(&(pointer)->last + 1) - (const char *)&(pointer)->first)

#endif /* SCHEDULER_PREFETCH_VM_H */
