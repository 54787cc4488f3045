# The tests that may give another result in a scheduled fiber than in a thread.
# `fiber` is that result: fail, skip or hang. With `time_slice: false`, an entry
# holds only when no slice is set.

- reason: Timeout surrounds an endless computation, which only a time slice lets it interrupt.
  fiber: hang
  time_slice: false
  tests:
    - TestTimeout#test_nested_timeout
    - TestTimeout#test_nested_timeout_error_identity
    - TestTimeout#test_timeout
