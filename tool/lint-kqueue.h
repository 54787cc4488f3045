/* Lets the linters read scheduler/backend/kqueue.c on Linux, with FreeBSD's <sys/event.h>. */
#include "test/native/select_kqueue.h"

/* Its other types would clash with glibc's. */
#define _SYS__TYPES_H_
#define __uintptr_t uintptr_t
