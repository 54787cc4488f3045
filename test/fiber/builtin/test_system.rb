# frozen_string_literal: true

require_relative "helper"

# What containers and sandboxes do to a process.
class TestBuiltinSchedulerSystem < BuiltinSchedulerTest
  def test_a_kernel_that_ignores_the_flags_of_a_transfer
    needs_fake_calls
    omit "the fake is for x86-64" unless RUBY_PLATFORM.start_with?("x86_64")
    assert_program(<<~RUBY, %w[waits line 200000])
      require "-test-/builtin_scheduler"
      Bug::Scheduler.fake_ignored_flags
      reader, writer = IO.pipe.each { |io| io.nonblock = false }
      Fiber.schedule { puts reader.gets, reader.read.size }
      Fiber.schedule { puts "waits"; writer.write("line\\n", "x" * 200_000); writer.close }
    RUBY
  end

  IDLE_WORKERS = <<~RUBY.freeze
    file = File.open(#{__FILE__.dump}).tap { |io| io.flock(File::LOCK_EX) }
    Array.new(20) { File.open(file.path) }.each { |io| Fiber.schedule { io.flock(File::LOCK_SH) && io.close } }
    file.close
    scheduler.run
  RUBY

  def test_idle_workers_end_when_a_thread_is_refused
    needs_fake_calls
    assert_program(<<~RUBY, %w[true ThreadError true])
      require "-test-/builtin_scheduler"
      many = -> { Dir.children("/proc/self/task").size > 10 }
      #{IDLE_WORKERS}
      Bug::Scheduler.fake_thread_limit
      p many.call, outcome { Thread.new {} }, !many.call
    RUBY
  end

  # The limit does not bind root, and counts all of a user's processes. So this becomes a user who has no others.
  def assert_room_for(code)
    linux_only
    omit "needs to change its user" unless system(EnvUtil.rubybin, "-e", "Process::Sys.setuid(1_000_000)", err: File::NULL)
    assert_program(<<~RUBY, %w[done])
      #{IDLE_WORKERS}
      Process::Sys.setuid(1_000_000 + Process.pid)
      Process.setrlimit(:NPROC, 12)
      Fiber.schedule { Timeout.timeout(3) { #{code} } } # sooner than they would end by themselves
    RUBY
  end

  def test_idle_workers_give_way_to_a_thread = assert_room_for('Thread.new { puts "done" }.join')
  def test_idle_workers_give_way_to_a_ractor = assert_room_for('puts Ractor.new { "done" }.take')
  def test_idle_workers_give_way_to_a_command = assert_room_for('system("echo done | cat")')
  def test_idle_workers_give_way_to_a_fork = assert_room_for('Process.wait(fork { Thread.new { puts "done" }.join })')

  def test_idle_workers_give_way_to_a_lookup_without_the_scheduler
    assert_room_for('Fiber.blocking { Addrinfo.getaddrinfo(nil, "http") }; puts "done"')
  end

  def test_a_privileged_spawn_copies_no_other_stacks
    linux_only
    omit "only root forks to spawn" unless Process.euid.zero?
    # A fork leaves each page that it has copied to fault at the next write.
    assert_program(<<~RUBY, %w[true])
      def faults = File.read("/proc/self/stat").split[9].to_i
      def deep(levels, &) = levels.zero? ? yield : deep(levels - 1, &)
      GC.disable
      gate = Thread::Queue.new
      500.times { Fiber.schedule { deep(1000) {}; gate.pop; deep(1000) {} } }
      before = nil
      Fiber.schedule { system("true") && (before = faults) && gate.close }
      scheduler.run
      p faults - before < 5000
    RUBY
  end

  def test_a_fork_after_a_spawn_has_every_stack
    assert_program(<<~RUBY, %w[spawned 300])
      gate = Thread::Queue.new
      readers = Array.new(300) { Fiber.schedule { gate.pop } }
      Fiber.schedule do
        system("echo spawned")
        Process.wait(fork { GC.start; puts readers.count { |fiber| !fiber.alive? } })
        gate.close
      end
    RUBY
  end
end
