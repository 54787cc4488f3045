# The tests that may give another result in a scheduled fiber than in a thread.
# `fiber` is that result: pass, fail, skip or hang. With `time_slice: false`, an entry
# holds only when no slice is set.

- reason: Timeout surrounds an endless computation, which only a time slice lets it interrupt.
  fiber: hang
  time_slice: false
  tests:
    - TestTimeout#test_nested_timeout
    - TestTimeout#test_nested_timeout_error_identity
    - TestTimeout#test_timeout

- reason: The test needs the main native thread, which fibers share and a thread does not have.
  fiber: pass
  tests:
    - TestThread#test_thread_native_thread_id_across_fork_on_linux

- reason: In a thread the test sometimes closes its pipe while its trap handler, on the main thread, is still in the write.
  fiber: pass
  tests:
    - TestProcess#test_wait_and_sigchild
