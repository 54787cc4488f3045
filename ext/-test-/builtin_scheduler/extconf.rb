# frozen_string_literal: true

create_makefile("-test-/builtin_scheduler") if have_header("poll.h")
