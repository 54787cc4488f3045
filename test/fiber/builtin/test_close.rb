# frozen_string_literal: true

require_relative "helper"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

class TestBuiltinSchedulerClose < BuiltinSchedulerTest
  CLOSERS = {
    close: :close.to_proc,
    close_in_another_thread: ->(io) { Thread.new { io.close }.join },
    close_in_a_blocking_fiber: ->(io) { Fiber.blocking { io.close } },
    close_of_an_alias: ->(io) { IO.for_fd(io.fileno, autoclose: false).close },
    reopen: ->(io) { File.open(File::NULL, "r+") { |null| io.reopen(null) } }
  }.freeze

  CLOSERS.each do |name, closer|
    define_method("test_#{name}_gives_each_waiter_one_error") do
      assert_in_fibers([[IOError, :went_on]] * 6) do
        near, = socket_pair
        fill(near)
        waits = [-> { near.read(1) }, -> { near.gets }, -> { near.wait_readable }, -> { IO.select([near]) },
                 -> { near.write("x") }, -> { near.wait_writable }]
        waiters = waits.map { |wait| start { [outcome(&wait), sleep(0.01) && :went_on] } }
        closer.call(near)
        waiters.map(&:value)
      end
    end
  end

  def test_the_message_is_that_of_threads
    assert_like_threads("stream closed in another thread") do
      reader, = pipe
      waiter = start { assert_raise(IOError) { reader.read }.message }
      reader.close
      waiter.value
    end
  end

  def test_reopen_by_path_moves_a_waiter_to_the_new_file
    assert_in_fibers(["", ""]) do
      reader, = pipe
      waiter = start { reader.read }
      reader.reopen(File::NULL)
      [waiter.value, reader.read]
    end
  end

  def test_a_waiter_that_was_already_woken_does_not_read_the_next_file
    assert_in_fibers([IOError, "new"]) do
      (first, first_writer), (second, second_writer) = Array.new(2) { pipe }
      number = second.fileno
      closer = start do
        first.read(1)
        second.close
        pipe.tap { |reader, writer| reader.fileno == number && writer.write("new") }
      end
      late = start { second.read(3) }
      first_writer.write("x")
      second_writer.write("old")
      [late.value, closer.value.first.read_nonblock(3)]
    end
  end

  def test_a_finalizer_closes
    assert_program(<<~RUBY, %w[IOError])
      reader, _writer = IO.pipe
      Fiber.schedule { reader.read rescue p $!.class }
      closer = proc { reader.close }
      Fiber.schedule do
        until reader.closed?
          ObjectSpace.define_finalizer(Object.new, closer)
          GC.start
          sleep 0.001
        end
      end
    RUBY
  end

  def test_a_fiber_closes_while_a_thread_reads
    assert_like_threads(IOError) do
      reader, = pipe
      thread = Thread.new { outcome { reader.read(1) } }
      Thread.pass until thread.stop?
      reader.close
      thread.value
    end
  end

  def test_half_close
    assert_like_threads(["", Errno::EPIPE]) do
      near, = socket_pair
      reading = start { near.read }
      near.close_read
      other, peer = socket_pair
      fill(other)
      writing = start { other.write("x") }
      peer.close
      [reading.value, writing.value == Errno::ECONNRESET ? Errno::EPIPE : writing.value]
    end
  end

  def test_closing_one_side_of_a_duplex_command
    assert_in_fibers(IOError) do
      command = closing(IO.popen("cat", "r+"))
      reading = start { command.read }
      command.close_read
      reading.value
    end
  end

  def test_a_duplicate_is_not_disturbed
    assert_like_threads("x") do
      reader, writer = pipe
      reader.wait_readable(0.001)
      duplicate = closing(reader.dup)
      waiter = start { duplicate.read(1) }
      reader.close
      writer.write("x")
      waiter.value
    end
  end

  # The old file stays open and readable; its number goes to a new one.
  def assert_number_reused_cleanly(&release)
    assert_in_fibers([nil, true, "new"]) do
      old, old_writer = IO.pipe
      closing([old.dup, old_writer])
      number = old.fileno
      release.call(old)
      old_writer.write("old")
      reader, writer = pipe
      assert_equal number, reader.fileno
      # A fiber's own clock would leave the scheduler's loop out.
      before = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
      early = reader.wait_readable(0.2)
      idle = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) - before < 0.1
      start { sleep(0.001) && writer.write("new") }
      [early, idle, reader.read(3)]
    end
  end

  def test_number_reused_after_close
    assert_number_reused_cleanly { |io| io.wait_readable(0.001) || io.close }
  end

  def test_number_reused_after_a_library_closed_its_descriptor
    assert_number_reused_cleanly do |io|
      io.autoclose = false
      io.wait_readable(0.001)
      Bug::Scheduler.close(io.fileno)
    end
  end

  def test_number_reused_after_a_library_closed_ours
    assert_number_reused_cleanly do |io|
      io.wait_readable(0.001)
      io.autoclose = false
      Bug::Scheduler.close(io.fileno)
    end
  end

  # A thread is interrupted while it computes, a fiber at its next wait. Closing is not that wait.
  def test_an_overdue_timeout_spares_close
    lingering = -> { tcp_pair.each { |socket| socket.setsockopt(Socket::Option.linger(true, 5)) } }
    with_file do |path|
      file = -> { closing([File.open(path), File.open(path, "w")]) }
      [[file, :close], [-> { pipe }, :close], [-> { blocking(pipe) }, :close], [-> { pipe }, :close_write],
       [-> { socket_pair }, :close], [lingering, :close]].each do |open, close|
        assert_like_threads([Timeout::Error, true, "buffered"]) do
          reader, writer = open.call
          writer.sync = false
          writer.write("buffered")
          [outcome { overdue { writer.public_send(close) } }, writer.closed?, writer.closed? && reader.read]
        end
      end
    end
  end

  def overdue
    null = closing([File.open(File::NULL, "w")]).first
    Timeout.timeout(0.01) do
      begin
        100.times { null.syswrite("x") } # uses up the calls that look at no clock
        finish = now + (Fiber.scheduler ? 0.03 : 10)
        nil while now < finish
      ensure
        yield
      end
      sleep 10
    end
  end

  def test_reopening_by_name_leaves_a_writer_alone
    with_file do |path|
      assert_like_threads(:done) do
        log = closing(File.open(path, "a")).tap { |file| file.sync = true }
        rotations = 0
        writer = start { sleep(0.001) && (log.write("line\n") until rotations == 5).then { :done } }
        5.times { sleep(0.002) && log.reopen(path) && (rotations += 1) }
        writer.value
      end
    end
  end

  def test_a_file_that_is_reopened_on_a_pipe_waits_as_one
    with_file do |path|
      assert_like_threads(300_000) do
        reader, writer = blocking(pipe)
        file = closing(File.open(path, "w")).tap { |it| it.syswrite("x") }.reopen(writer)
        reading = start { reader.read(300_000).size }
        file.syswrite("x" * 300_000) && reading.value
      end
    end
  end
end
