# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerLimits < BuiltinSchedulerTest
  def calls_that_wait
    reader, writer = pipe
    buffer = IO::Buffer.new(1)
    { fiber: [], yield: [], kernel_sleep: [0], block: [:x, 0], timeout_after: [1, RuntimeError], io_wait: [writer, 4, 0],
      io_select: [[], [], [], 0], io_read: [reader, buffer, 0, 0], io_write: [writer, buffer, 0, 0],
      io_pread: [reader, buffer, 0, 0, 0], io_pwrite: [writer, buffer, 0, 0, 0], io_close: [reader],
      process_wait: [-1, 0], address_resolve: ["127.0.0.1"], blocking_operation_wait: [-> {}] }
  end

  def assert_refused(scheduler, message, calls)
    calls.each do |name, arguments|
      assert_raise_with_message(FiberError, message, name.to_s) { scheduler.public_send(name, *arguments) { nil } }
    end
  end

  def test_calls_in_the_wrong_state
    everything = calls_that_wait.merge(unblock: [:x, Fiber.current], fiber_interrupt: [Fiber.current, RuntimeError])
    assert_refused Fiber::BuiltinScheduler.allocate, /uninitialized/, everything.merge(run: [], close: [], closed?: [], backend: [])
    assert_refused Fiber::BuiltinScheduler.new, /not installed/, everything
    assert_refused with_scheduler(&:itself), /closed/, everything.merge(run: [])
    with_scheduler { |scheduler| in_thread { assert_refused scheduler, /another thread/, calls_that_wait.merge(run: [], close: []) } }
  end

  def test_installing_the_wrong_one
    closed = with_scheduler(&:itself)
    with_scheduler do |scheduler|
      in_thread { assert_raise_with_message(FiberError, /another thread/) { Fiber.set_scheduler(scheduler) } }
      assert_raise_with_message(FiberError, /closed/) { Fiber.set_scheduler(closed) }
      assert_raise(TypeError) { scheduler.dup }
      assert_same scheduler, Fiber.scheduler
    end
  end

  def test_a_fiber_cannot_run_or_close_its_scheduler
    assert_in_fibers([FiberError, FiberError, FiberError, false]) do |scheduler|
      [outcome { scheduler.run }, outcome { scheduler.close }, outcome { Fiber.set_scheduler(nil) }, scheduler.closed?]
    end
  end

  def test_bad_arguments
    largest = (2**((0.size * 8) - 1)) - 1
    reader, writer = pipe
    buffer = IO::Buffer.new(4)
    scheduled do |scheduler|
      { [:kernel_sleep, Float::NAN] => RangeError, [:kernel_sleep, 1e300] => RangeError, [:block, :x, "1"] => TypeError,
        [:block, :x, Float::NAN] => FloatDomainError, [:unblock, :x, 1] => TypeError, [:unblock, :x, Fiber.allocate] => FiberError,
        [:io_wait, 1, 1, 0] => TypeError, [:io_wait, reader, 0, 0] => ArgumentError, [:io_wait, IO.allocate, 1, 0] => IOError,
        [:io_read, reader, "text", 0, 0] => TypeError, [:io_read, reader, buffer, 5, 0] => ArgumentError,
        [:io_read, reader, buffer, 0, 5] => ArgumentError, [:io_read, reader, buffer, -1, 0] => ArgumentError,
        [:io_write, writer, buffer, 1, largest] => ArgumentError, [:io_read, reader, IO::Buffer.for("x"), 1, 0] => IO::Buffer::AccessError,
        [:io_close, 1] => TypeError, [:process_wait, "1", 0] => TypeError, [:address_resolve, "a\0"] => ArgumentError,
        [:address_resolve, nil] => TypeError, [:blocking_operation_wait, 1] => TypeError, [:fiber] => ArgumentError,
        [:fiber_interrupt, Fiber.current, 1] => TypeError, [:fiber_interrupt, Fiber.new { nil }, RuntimeError] => FiberError,
        [:timeout_after, 1, RuntimeError] => LocalJumpError }.each do |call, error|
        assert_raise(error, call.first.to_s) { scheduler.public_send(*call) }
      end
      assert_raise(TypeError) { scheduler.timeout_after(0, String) { sleep 0 } }
      assert_not_predicate buffer, :locked?
    end
  end

  def test_a_buffer_is_locked_during_its_wait
    assert_in_fibers([IO::Buffer::LockedError, RuntimeError, false]) do
      buffer = IO::Buffer.new(4)
      reading = start { buffer.read(pipe.first, 4) }
      [outcome { buffer.free }, reading.cancel || reading.value, buffer.locked?]
    end
  end

  def test_running_out_of_descriptors
    assert_program(<<~RUBY, %w[Errno::EMFILE true x])
      Process.setrlimit(:NOFILE, 64)
      reader, writer = IO.pipe
      pid = spawn("sleep 0.1")
      files = []
      begin; loop { files << File.open(File::NULL) }; rescue Errno::EMFILE; end
      Thread.new { Fiber.set_scheduler(:builtin) rescue p $!.class }.join
      Fiber.schedule { puts reader.read(1) }
      Fiber.schedule { p Process.wait2(pid).last.success?; writer.write("x") }
    RUBY
  end

  def test_running_out_of_stacks
    omit "needs /proc and an address space limit" if !File.exist?("/proc/self/statm") || sanitized?
    assert_program(<<~RUBY, %w[FiberError true again])
      Process.setrlimit(:AS, (File.read("/proc/self/statm").to_i * 4096) + 300_000_000)
      gate = Thread::Queue.new
      started = finished = 0
      begin
        100_000.times { Fiber.schedule { gate.pop; finished += 1 }; started += 1 }
      rescue FiberError => error
        p error.class
      end
      gate.close
      scheduler.run
      p started == finished
      Fiber.schedule { sleep 0; puts "again" }
    RUBY
  end

  def test_stack_overflow_is_a_fiber_error
    assert_program("def down = down; Fiber.schedule { down }; Fiber.schedule { puts 'next' }", %w[next], /SystemStackError/, status: 1)
  end

  def test_ractors
    assert_program(<<~RUBY, ["[2000, 2000, 2000]"])
      ractors = Array.new(3) do
        Ractor.new do
          Fiber.set_scheduler(:builtin)
          total = 0
          20.times do
            reader, writer = IO.pipe
            100.times { Fiber.schedule { size = reader.read(1).size; total += size } }
            Fiber.schedule { 100.times { sleep 0; writer.write("x") } }
            Fiber.scheduler.run
            GC.start(full_mark: false)
          end
          total
        end
      end
      p ractors.map(&(Ractor.method_defined?(:value) ? :value : :take))
    RUBY
  end

  def test_m_n_threads
    assert_program(<<~RUBY, ["[50, 50, 50, 50]"], env: { "RUBY_MN_THREADS" => "1" })
      queue = Thread::Queue.new
      threads = Array.new(4) do
        Thread.new do
          Fiber.set_scheduler(:builtin)
          reader, writer = IO.pipe
          count = 0
          Fiber.schedule { count += 1 while reader.read(1) }
          Fiber.schedule { 50.times { sleep 0.0005; writer.write(queue.pop) }; writer.close }
          Fiber.scheduler.run
          count
        end
      end
      200.times { queue << "x"; Thread.pass }
      p threads.map(&:value)
    RUBY
  end

  # Sets `ours` to the descriptors of a new scheduler.
  OURS = <<~RUBY
    Fiber.set_scheduler(nil)
    before = open_descriptors
    scheduler = Fiber.set_scheduler(:builtin)
    Fiber.schedule { IO.pipe { |reader, _| reader.wait_readable(0.001) } }
    scheduler.run
    ours = open_descriptors - before
  RUBY

  def test_its_descriptors_are_reserved_while_it_is_open
    assert_program(<<~RUBY, ["[ArgumentError]", "x", "[IO]", "[IO]"])
      #{OURS}
      wrap = ->(numbers) { p numbers.map { |fd| outcome { IO.for_fd(fd, autoclose: false).class } }.uniq }
      reuse = -> { wrap.call(Array.new(16) { File.open(File::NULL) }.tap { $keep = it }.map(&:fileno)) }
      wrap.call(ours)
      reader, writer = IO.pipe
      Fiber.schedule { puts reader.read(1) }
      Fiber.schedule { sleep 0.001; writer.write("x") }
      scheduler.run
      Process.wait(fork(&reuse))
      scheduler.close
      reuse.call
    RUBY
  end

  def test_a_backend_that_was_closed_behind_its_back_is_replaced
    assert_program(<<~RUBY, %w[served])
      require "-test-/builtin_scheduler"
      #{OURS}
      reader, writer = IO.pipe
      Fiber.schedule { puts reader.gets }
      Fiber.schedule { sleep(0.01) && writer.puts("served") }
      ours.each { |fd| Bug::Scheduler.close(fd) }
      scheduler.run
    RUBY
  end

  def test_a_backend_that_cannot_be_replaced_is_an_error
    assert_program(<<~RUBY, %w[cleaned], /lost its event queue.*Errno::EMFILE/, status: 1)
      require "-test-/builtin_scheduler"
      #{OURS}
      reader, _writer = IO.pipe
      Fiber.schedule { begin; reader.read; ensure puts "cleaned"; end }
      ours.each { |fd| Bug::Scheduler.close(fd) }
      Process.setrlimit(:NOFILE, 3)
      scheduler.run
    RUBY
  end
end
