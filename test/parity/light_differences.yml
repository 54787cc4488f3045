# The tests that may give another result with Thread::Light in the place of Thread.
# `light` is that result: pass, fail, skip or hang.

- reason: Light threads share one native thread.
  light: fail
  tests:
    - "thread/native_thread_id_spec.rb: Thread#native_thread_id each thread has different native thread id"

- reason: The main thread is no Thread::Light, and the spec asks each listed thread for the replaced class.
  light: fail
  tests:
    - "thread/list_spec.rb: Thread.list returns instances of Thread and not null or nil values"

- reason: >-
    A light thread starts in a block written in C. Ruby counts such a frame when it resolves the negative end of a
    range, though no backtrace shows it.
  light: fail
  tests:
    - "thread/backtrace_spec.rb: Thread#backtrace can be called with a range whose end is negative"
    - "thread/backtrace_locations_spec.rb: Thread#backtrace_locations can be called with a range whose end is negative"
