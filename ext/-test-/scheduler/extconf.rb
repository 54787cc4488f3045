# frozen_string_literal: true

create_makefile("-test-/scheduler") if have_header("poll.h")
