/* Read before anything else, this selects the kqueue backend in a tree that was configured for epoll. */
#include "ruby/internal/config.h"
#undef BUILTIN_SCHEDULER_EPOLL
#define BUILTIN_SCHEDULER_KQUEUE 1
