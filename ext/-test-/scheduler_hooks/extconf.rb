# frozen_string_literal: true

create_makefile("-test-/scheduler_hooks")
