#ifndef SCHEDULER_PRELUDE_H
#define SCHEDULER_PRELUDE_H
/* What every file of scheduler_builtin.c may use of the system and of Ruby. */

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ccan/list/list.h"
#include "eval_intern.h"
#include "hrtime.h"
#include "internal/array.h"
#include "internal/cont.h"
#include "internal/error.h"
#include "internal/gc.h"
#include "internal/hash.h"
#include "internal/io.h"
#include "internal/object.h"
#include "internal/thread.h"
#include "ractor_core.h"
#include "ruby/atomic.h"
#include "ruby/debug.h"
#include "ruby/encoding.h"
#include "ruby/fiber/scheduler.h"
#include "ruby/io/buffer.h"
#include "ruby/ractor.h"
#include "vm_core.h"

#include "darray.h"

#endif /* SCHEDULER_PRELUDE_H */
