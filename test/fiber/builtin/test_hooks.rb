# frozen_string_literal: true

require_relative "helper"
require_relative "../scheduler"
require "zlib"

# For each hook, one program on the reference scheduler and on the built-in one.
class TestBuiltinSchedulerHooks < BuiltinSchedulerTest
  def setup
    super
    @log = []
  end

  # The block runs on the main fiber, and its fibers write to @log. That a
  # :waits entry precedes another fiber's proves that the first one parked.
  def assert_parity(hook, expected, reference: IOBufferScheduler, &)
    subclass = logging_scheduler
    [-> { reference.new }, -> { :builtin }, -> { subclass }].each do |make|
      @log = []
      in_thread do
        scheduler = Fiber.set_scheduler(make.call)
        yield scheduler
      end
      assert_equal expected, @log
    end
    assert_include subclass.calls, hook
  end

  def waiter(&wait)
    Fiber.schedule do
      @log << :waits
      @log << outcome(&wait)
    end
  end

  def releaser
    Fiber.schedule do
      @log << :releases
      yield
    end
  end

  def test_fiber
    assert_parity(:fiber, [:inside, true]) { @log << Fiber.schedule { @log << :inside }.is_a?(Fiber) }
  end

  def test_kernel_sleep
    assert_parity(:kernel_sleep, %i[waits releases woke]) do
      waiter { sleep(0.01) && :woke }
      releaser { nil }
    end
  end

  def test_block_and_unblock
    %i[block unblock].each do |hook|
      assert_parity(hook, [:waits, :waits, :releases, :item, nil]) do
        queue = Thread::Queue.new
        waiter { queue.pop }
        waiter { Thread::Queue.new.pop(timeout: 0.05).tap { sleep 0.001 until @log.include?(:item) } }
        releaser { queue << :item }
      end
    end
  end

  def test_timeout_after
    assert_parity(:timeout_after, [:waits, :releases, Timeout::Error]) do
      waiter { Timeout.timeout(0.01) { sleep 20 } }
      releaser { nil }
    end
  end

  def test_io_wait
    assert_parity(:io_wait, [:waits, :releases, IO::READABLE]) do
      reader, writer = pipe
      waiter { reader.wait(IO::READABLE, 10) }
      releaser { writer.write("x") }
    end
  end

  def test_io_read
    assert_parity(:io_read, [:waits, :waits, :releases, [4, "_abcd"], "x"]) do
      (reader, writer), (other, other_writer) = Array.new(2) { pipe }
      buffer = IO::Buffer.new(5).tap { |it| it.clear("_".ord) }
      waiter { [buffer.read(reader, 4, 1), buffer.get_string] }
      waiter { other.read(1) }
      releaser { writer.write("ab") && sleep(0.01) && writer.write("cd") && sleep(0.01) && other_writer.write("x") }
    end
  end

  def test_io_write
    assert_parity(:io_write, [:waits, :releases, 3, :waits, Errno::EPIPE]) do |scheduler|
      reader, writer = pipe
      filled = fill(writer)
      waiter { IO::Buffer.for("abcd").write(writer, 3, 1) }
      releaser { reader.read(filled) }
      scheduler.run
      reader.close
      waiter { writer.write("x") }
    end
  end

  def test_io_pread_and_io_pwrite
    %i[io_pread io_pwrite].each do |hook|
      assert_parity(hook, [:waits, [2, "1ab4", 3, "b45", 0]]) do |scheduler|
        with_file("012345") do |path|
          file = closing(File.open(path, "r+"))
          buffer = IO::Buffer.new(3)
          waiter { [file.pwrite("ab", 2), file.pread(4, 1), buffer.pread(file, 3, 3), buffer.get_string, file.pos] }
          scheduler.run
        end
      end
    end
  end

  # The reference scheduler never parks for a file.
  def test_io_pread_and_io_pwrite_park_for_a_large_transfer
    text = "x" * 8_000_000
    with_file do |path|
      assert_in_fibers([8_000_000] * 4) do
        file = closing(File.open(path, "r+"))
        buffer = IO::Buffer.new(text.size)
        [-> { file.pwrite(text, 1) }, -> { file.pread(text.size, 1).count("x") },
         -> { buffer.pread(file, 1, text.size) }, -> { buffer.pwrite(file, 1, text.size) }].map { |call| value_after_parking(&call) }
      end
    end
  end

  def test_io_select
    reader, writer = pipe
    assert_parity(:io_select, [:waits, :releases, [[reader], [], []]]) do
      waiter { IO.select([reader], nil, nil, 10).tap { reader.read(1) } }
      releaser { writer.write("x") }
    end
  end

  def test_process_wait
    assert_parity(:process_wait, [:waits, :releases, 3]) do
      reader, writer = pipe
      pid = spawn("read line; exit 3", in: reader)
      waiter { Process.wait2(pid).last.exitstatus }
      releaser { writer.puts }
    end
  end

  def test_address_resolve
    lookup = -> { Addrinfo.getaddrinfo("localhost", 80, :INET, :STREAM).map(&:ip_address).uniq }
    assert_parity(:address_resolve, [:waits, :releases, lookup.call]) do |scheduler|
      # A worker that is done at once leaves nothing to park for.
      5000.times.find do
        @log.clear
        waiter(&lookup)
        releaser { nil }
        scheduler.run
        @log[1] == :releases
      end
    end
  end

  def test_blocking_operation_wait
    text = Random.new(1).bytes(4_000_000)
    assert_parity(:blocking_operation_wait, [:waits, :releases, Zlib.crc32(Zlib.deflate(text))]) do
      waiter { Zlib.crc32(Zlib.deflate(text)) }
      releaser { nil }
    end
  end

  def test_close
    %i[scheduler_close close].each do |hook|
      assert_parity(hook, [:waits, :woke, true]) do |scheduler|
        waiter { sleep(0.01) && :woke }
        Fiber.set_scheduler(nil)
        @log << scheduler.closed?
      end
    end
  end

  # The reference scheduler has none of the hooks from here on.

  def test_io_close
    subclass = logging_scheduler
    [:builtin, subclass].each do |choice|
      scheduled(choice) do |scheduler|
        reader, writer = pipe
        waiting = start { reader.read }
        assert_equal [true, IOError, true], [scheduler.io_close(reader), waiting.value, reader.closed?]
        writer.close
      end
    end
    assert_equal 2, subclass.calls.count(:io_close)
  end

  def test_an_override_of_io_close_may_close_another_io_first
    reader, writer = pipe
    shown = []
    subclass = Class.new(Fiber::BuiltinScheduler) do
      define_method(:io_close) do |io|
        shown << io
        writer.dup.close if io == reader && shown.size < 10
        io.close
      end
    end
    scheduled(subclass.new) { reader.close }
    assert_equal [true, 2], [reader.closed?, shown.size]
  end

  def test_fiber_interrupt
    assert_in_fibers([true, :returned, ArgumentError, false]) do |scheduler|
      log = []
      fiber = Fiber.schedule { log << outcome { sleep } }
      log << scheduler.fiber_interrupt(fiber, ArgumentError.new) << :returned
      scheduler.yield
      log << scheduler.fiber_interrupt(fiber, ArgumentError.new)
    end
  end

  def test_yield
    with_scheduler do |scheduler|
      %i[a b].each { |name| Fiber.schedule { 2.times { (@log << name) && scheduler.yield } } }
    end
    assert_equal %i[a b a b], @log
  end

  def test_results_when_called_from_ruby
    scheduled do |scheduler|
      reader, writer = pipe
      near, far = socket_pair
      buffer = IO::Buffer.new(8)
      fiber = Fiber.current

      assert_equal [false, false], [scheduler.block(:x, 0.001), scheduler.io_wait(reader, IO::READABLE, 0.001)]
      start { sleep(0.001) && scheduler.unblock(:x, fiber) }
      assert_equal true, scheduler.block(:x)
      assert_equal IO::WRITABLE, scheduler.io_wait(near, IO::READABLE | IO::WRITABLE, nil)
      far.close
      assert_equal IO::READABLE, scheduler.io_wait(near, IO::READABLE, nil)
      assert_equal(-Errno::EAGAIN::Errno, scheduler.io_read(reader, buffer, 0, 0))
      assert_equal(-Errno::ESPIPE::Errno, scheduler.io_pread(reader, buffer, 0, 1, 0))
      assert_equal 3, scheduler.io_write(writer, IO::Buffer.for("abc"), 1, 0)
      assert_equal 3, scheduler.io_read(reader, buffer, 1, 0)
      assert_equal ["127.0.0.1"], scheduler.address_resolve("127.0.0.1")
      assert_nil scheduler.address_resolve("")
      assert_equal(-1, scheduler.process_wait(Process.pid, 0).pid)
      assert_not_same Thread.current, scheduler.blocking_operation_wait(-> { Thread.current })
    end
  end

  def test_timeout_after_builds_the_exception_from_its_arguments
    error = scheduled { |scheduler| assert_raise(NameError) { scheduler.timeout_after(0, NameError, "late", :it) { sleep 0 } } }
    assert_equal ["late", :it], [error.message, error.name]
  end

  def test_an_early_unblock_ends_the_next_block_whatever_its_blocker
    [nil, :x, :y].product([nil, :x]) do |given, asked|
      assert_in_fibers([true, false, true]) do |scheduler|
        fiber = Fiber.current
        scheduler.unblock(given, fiber)
        seen = [scheduler.block(asked, 5), scheduler.block(asked, 0.001)]
        thread = Thread.new { scheduler.unblock(given, fiber) }
        Fiber.blocking { thread.join }
        seen << scheduler.block(asked, 5)
      end
    end
  end

  def test_an_early_unblock_cuts_no_wait_of_rubys_own_short
    assert_in_fibers([true] * 3) do |scheduler|
      [-> { sleep 0.02 }, -> { Thread::Queue.new.pop(timeout: 0.02) }, -> { pipe.first.wait_readable(0.02) }].map do |wait|
        scheduler.unblock(nil, Fiber.current)
        due = now + 0.02
        wait.call
        now >= due
      end
    end
  end

  def test_a_plain_timeout_gives_any_scheduler_a_class_that_the_block_does_not_rescue
    { nil => Timeout::Error, ArgumentError => :rescued }.each do |named, result|
      given = []
      assert_parity(:timeout_after, [:waits, result], reference: Fiber::BuiltinScheduler) do |scheduler|
        scheduler.define_singleton_method(:timeout_after) { |*all, &block| (given << all[1]) && super(*all, &block) }
        waiter { Timeout.timeout(0.001, named) { outcome { sleep 20 } && :rescued } }
      end
      # Since 4.0, Timeout passes an instance of it.
      ancestries = given.map { |error| [Exception, StandardError] & (error.is_a?(Class) ? error : error.class).ancestors }
      assert_equal [[Exception, *(StandardError if named)]] * 3, ancestries
    end
  end

  def test_an_unblock_during_an_override_is_not_lost
    queue = Thread::Queue.new
    scheduler = Fiber::BuiltinScheduler.new
    scheduler.define_singleton_method(:block) { |*all| (queue << :item) && super(*all) }
    assert_equal :item, scheduled(scheduler) { queue.pop }
  end
end
