/* Lets the linters read scheduler/kqueue.c on Linux, with FreeBSD's <sys/event.h>. */
#include "ruby/internal/config.h"
#undef BUILTIN_SCHEDULER_EPOLL
#define BUILTIN_SCHEDULER_KQUEUE 1

/* Its other types would clash with glibc's. */
#define _SYS__TYPES_H_
#define __uintptr_t uintptr_t
