# frozen_string_literal: true

require_relative "helper"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

class TestBuiltinSchedulerIO < BuiltinSchedulerTest
  READS = {
    read: ->(io) { io.read(2) },
    gets: :gets.to_proc,
    readpartial: ->(io) { io.readpartial(9) },
    sysread: ->(io) { io.sysread(9) },
    getc: ->(io) { io.getc + io.getc },
    wait_readable: ->(io) { io.wait_readable && io.read_nonblock(9) },
    select: ->(io) { IO.select([io])[0][0].read_nonblock(9) }
  }.freeze

  WRITES = {
    write: ->(io) { io.write("ab") },
    writev: ->(io) { io.write("a", "b") },
    syswrite: ->(io) { io.syswrite("ab") },
    wait_writable: ->(io) { io.wait_writable && io.syswrite("ab") },
    select: ->(io) { IO.select(nil, [io])[1][0].syswrite("ab") }
  }.freeze

  %i[pipe socket_pair].product([true, false]) do |kind, nonblock|
    suffix = "#{kind}#{"_in_blocking_mode" unless nonblock}"

    READS.each do |name, read|
      define_method("test_#{name}_reads_#{suffix}") do
        assert_waits("x\n") do
          reader, writer = send(kind).each { |io| io.nonblock = nonblock }
          [-> { read.call(reader) }, -> { writer.write("x\n") if reader.nonblock? == nonblock }]
        end
      end
    end

    WRITES.each do |name, write|
      define_method("test_#{name}_writes_#{suffix}") do
        assert_waits(2) do
          reader, writer = send(kind)
          filled = fill(writer)
          writer.nonblock = nonblock
          [-> { write.call(writer) }, -> { reader.read(filled) if writer.nonblock? == nonblock }]
        end
      end
    end
  end

  def test_a_cancelled_read_into_a_slice_keeps_what_it_has_read
    assert_like_threads("\0abc\0") do
      reader, writer = blocking(pipe)
      buffer = IO::Buffer.new(11)
      writer.write("abc")
      reading = start { buffer.slice(1, 10).read(reader, 10) }
      sleep 0.001 while reader.wait_readable(0)
      sleep 0.01
      reading.kill
      reading.value
      buffer.get_string(0, 5)
    end
  end

  def test_a_descriptor_that_cannot_be_polled
    linux_only
    path_only = closing(IO.new(IO.sysopen(__FILE__, 0o10000000))) # O_PATH
    refusal = in_thread { outcome { path_only.wait_readable(1) } }
    assert_include [Errno::EBADF, IOError], refusal # the latter with musl
    assert_in_fibers(refusal) { outcome { path_only.wait_readable(1) } }
  end

  # As a database driver's sockets are. Had the first kept the thread, the second's query would not be sent.
  def test_waits_for_a_borrowed_descriptor_take_turns
    assert_in_fibers([0, 1] * 3) do
      order = []
      pipes = Array.new(2) { pipe }
      waiters = pipes.each_with_index.map do |(reader, _), index|
        borrowed = IO.for_fd(reader.fileno, autoclose: false)
        start { 3.times { borrowed.wait_readable && (order << index) } }
      end
      pipes.each { |_, writer| writer.write("x") }
      waiters.each(&:value)
      order.each_slice(2).flat_map(&:sort)
    end
  end

  # epoll shows each registration with its data, which is new each time that one is made (proc_pid_fdinfo(5)).
  def test_a_registration_serves_the_next_wait
    omit "needs epoll" unless with_scheduler(&:backend) == :epoll
    assert_program(<<~'RUBY', %w[1 true])
      reader, writer = IO.pipe
      registration = lambda do
        start { sleep(0) && writer.write("x") }
        reader.read(1)
        Dir["/proc/self/fdinfo/*"].flat_map { |path| File.exist?(path) ? File.readlines(path).grep(/^tfd:\s+#{reader.fileno}\s/) : [] }
      end
      Fiber.schedule { Array.new(2) { registration.call }.then { |first, second| p first.size, first == second } }
    RUBY
  end

  def test_flush_waits_and_sends_each_byte_once
    assert_like_threads([Timeout::Error, "ab"]) do
      reader, writer = pipe
      filled = fill(writer)
      writer.nonblock = writer.sync = false
      writer.write("ab")
      cancelled = outcome { Timeout.timeout(0.01) { writer.flush } }
      start { writer.close }
      [cancelled, reader.read[filled..]]
    end
  end

  def test_syswrite_in_blocking_mode_writes_everything
    assert_like_threads([500_000] * 2) do
      reader, writer = blocking(pipe)
      writing = start { writer.syswrite("x" * 500_000) }
      [reader.read(500_000).size, writing.value]
    end
  end

  def test_terminal
    require "pty"
    require "io/console"
    assert_waits("k") do
      master, slave = blocking(closing(PTY.open))
      [-> { slave.getch }, -> { master.write("k") }]
    end
    assert_like_threads([300_000, false]) do
      master, slave = blocking(closing(PTY.open))
      slave.raw!
      start { slave.write("x" * 300_000) }
      [master.read(300_000).size, slave.nonblock?]
    end
  end

  def test_io_timeout
    expected = ["Blocking operation timed out!", "Blocking operation timed out!", nil, "x"]
    assert_like_threads(expected) do
      reader, writer = pipe.each { |io| io.timeout = 0.01 }
      messages = [-> { reader.read(1) }, -> { writer.write("x" * 500_000) }].map { |call| assert_raise(IO::TimeoutError, &call).message }
      idle, = pipe.each { |io| io.timeout = 0.01 }
      [*messages, idle.wait_readable, reader.read(1)]
    end
  end

  def test_readers_are_served_in_order
    assert_in_fibers(%W[a\n b\n c\n d\n]) do
      reader, writer = pipe
      readers = Array.new(4) { start { reader.gets } }
      writer.write("a\nb\n")
      sleep 0.01
      writer.write("c\nd\n")
      readers.map(&:value)
    end
  end

  def test_a_cancelled_reader_passes_its_turn_on
    assert_in_fibers([RuntimeError, "x"]) do
      reader, writer = pipe
      readers = Array.new(2) { start { reader.read(1) } }
      writer.write("x")
      readers.first.cancel
      readers.map(&:value)
    end
  end

  def test_buffered_writers_lose_nothing_behind_a_slow_reader
    assert_in_fibers({ "a" => 300_000, "b" => 300, "c" => 300_000 }) do
      reader, writer = pipe
      writer.sync = false
      writers = { "a" => 30_000, "b" => 30, "c" => 30_000 }.map do |letter, size|
        start { 10.times { writer.write(letter * size) && sleep(0.001) } }
      end
      start { writers.each(&:value) && writer.close }
      text = +""
      text << reader.readpartial(10_000) && sleep(0.0001) until reader.eof?
      text.each_char.tally
    end
  end

  def test_the_main_program_writes_while_a_fiber_is_stuck_writing
    reader, writer = pipe
    draining = with_scheduler do
      Fiber.schedule { writer.write("a" * 500_000) }
      thread = Thread.new(Thread.current) { |main| (Thread.pass until main.stop?) || reader.read }
      writer.write("b")
      writer.close
      thread
    end
    assert_equal "ab", draining.value.squeeze
  end

  def test_a_long_conversation_then_a_burst_and_the_end
    assert_like_threads("abc") do
      near, far = socket_pair
      start { far.write(far.read(1)) until far.eof? }
      200.times { near.write("x") && near.read(1) }
      far.write("abc")
      far.close_write
      near.read.tap { near.close }
    end
  end

  def test_select_results_and_errors
    assert_like_threads([nil, nil, TypeError, ArgumentError, IOError, true, nil]) do
      reader, writer = pipe
      closed, hung_up = pipe.tap { |ends| ends.first.close }
      wrapper = Struct.new(:to_io).new(writer)
      ended, = pipe.tap { |ends| ends.last.close }
      hung_up.close
      [IO.select([reader], nil, [reader], 0.01), IO.select(nil, nil, nil, 0.001),
       outcome { IO.select(1) }, outcome { IO.select([], [], [], -1) }, outcome { IO.select([closed]) },
       IO.select([reader], [wrapper, writer]) == [[], [wrapper, writer], []], IO.select(nil, nil, [ended], 0.03)]
    end
  end

  def test_priority_data
    assert_waits(IO::PRIORITY) do
      server = tcp_server
      near = closing(TCPSocket.new("127.0.0.1", server.addr[1]))
      far = closing(server.accept)
      [-> { near.wait(IO::PRIORITY, nil) }, -> { far.send("!", Socket::MSG_OOB) }]
    end
  end

  def test_files_and_devices_are_always_ready
    with_file("text") do |path|
      assert_like_threads([[5, "text"], [5, ""]]) do
        [path, File::NULL].map { |name| File.open(name, "r+") { |io| [io.wait(IO::READABLE | IO::WRITABLE, 1), io.read] } }
      end
    end
  end

  def test_uncached_and_large_reads
    content = Random.new(1).bytes(6_000_000)
    with_file(content) do |path|
      assert_like_threads([true] * 3) do
        File.open(path) do |file|
          [-> { file.sysread(2_000_000) == content[0, 2_000_000] }, -> { file.pread(99_999, 7) == content[7, 99_999] },
           -> { File.binread(path) == content }].map do |read|
            file.fsync
            file.advise(:dontneed)
            file.pread(1, 0)
            read.call
          end
        end
      end
    end
  end

  def test_extension_waits
    assert_waits(IO::READABLE) do
      reader, writer = pipe
      [-> { Bug::Scheduler.wait_for_single_fd(reader.fileno, IO::READABLE, 20) }, -> { writer.write("x") }]
    end
    assert_waits([1, true]) do
      reader, writer = pipe
      [-> { Bug::Scheduler.fd_select(reader.fileno, 20) }, -> { writer.write("x") }]
    end
    assert_like_threads([Timeout::Error, [0, false]]) do
      [outcome { Timeout.timeout(0.01) { Bug::Scheduler.wait_for(20) } }, Bug::Scheduler.fd_select(pipe.first.fileno, 0.001)]
    end
    assert_equal(-Errno::EBADF::Errno, scheduled { Bug::Scheduler.wait_for_single_fd(999, IO::READABLE, 1) })
  end

  DRAINS = {
    read: :read.to_proc, read_length: ->(io) { io.read(99) }, gets: :gets.to_proc, readlines: :readlines.to_proc,
    readpartial: ->(io) { loop { io.readpartial(3) } }, sysread: ->(io) { loop { io.sysread(3) } },
    getbyte: ->(io) { nil while io.getbyte }, eof: ->(io) { io.readpartial(99) until io.eof? },
    copy_stream: ->(io) { IO.copy_stream(io, File::NULL) },
    buffer: ->(io) { IO::Buffer.new(99).read(io, 99).then { |count| count.negative? ? raise(SystemCallError, -count) : count } }
  }.freeze

  def reset(socket)
    socket.setsockopt(Socket::Option.linger(true, 0))
    socket.close
  end

  def plain(socket) = IO.for_fd(socket.fileno, autoclose: false)

  DRAINS.each do |name, drain|
    define_method("test_#{name}_reports_a_reset") do
      # In a thread, IO::Buffer waits only in blocking mode.
      [:itself.to_proc, method(:plain)].product([false, name != :buffer].uniq, [true, false], ["", "part"]) do |wrap, nonblock, early, text|
        assert_like_threads(Errno::ECONNRESET) do
          near, far = tcp_pair
          near.nonblock = nonblock
          far.write(text)
          reset(far) if early
          reading = start { drain.call(wrap.call(near)) }
          reset(far) unless early
          reading.value.tap { near.close }
        end
      end
    end
  end

  def test_a_write_reports_a_reset_and_then_a_broken_pipe
    linux_only
    writes = [->(io) { io.write("x") }, ->(io) { io.write("x", "y") }, ->(io) { io.syswrite("x") }]
    [:itself.to_proc, method(:plain)].product(writes) do |wrap, write|
      assert_like_threads([Errno::ECONNRESET, Errno::EPIPE]) do
        near, far = tcp_pair
        reset(far)
        near.wait_readable
        io = wrap.call(near).tap { |it| it.sync = true }
        Array.new(2) { outcome { write.call(io) } }
      end
    end
  end

  def test_a_buffer_write_reports_an_error_after_progress
    assert_like_threads(-Errno::EPIPE::Errno) do
      reader, writer = blocking(pipe)
      writing = start { IO::Buffer.new(1_000_000).write(writer, 1_000_000) }
      reader.read(100_000)
      reader.close
      writing.value
    end
  end

  # The first bytes raise SIGIO, whose handler lets the other thread run at the
  # writer's next check for interrupts.
  def test_a_write_stays_whole_beside_another_thread
    omit "the constants are those of Linux on x86 and ARM" unless RUBY_PLATFORM.match?(/(86|64|arm.*)-linux/)
    ['"a" * 1_000_000', '"a" * 500_000, "a" * 500_000'].product(%w[UNIXSocket.pair IO.pipe]) do |arguments, pair|
      assert_program(<<~RUBY, %w[ab])
        reader, writer = #{pair}
        gate = Thread::Queue.new
        other = Thread.new { gate.pop; writer.write("b") }
        draining = Thread.new { gate.pop; Thread.pass until other.stop?; reader.read }
        Thread.pass until gate.num_waiting == 2
        trap(:IO) { gate.close; 10.times { Thread.pass } }
        Fiber.schedule do
          writer.write("a") && sleep(0) && writer.wait(IO::PRIORITY, 0.001) # now the scheduler knows this IO
          reader.fcntl(8, $$) # F_SETOWN
          reader.fcntl(4, reader.fcntl(3) | 0x2000) # O_ASYNC
          writer.write(#{arguments})
          other.join
          writer.close
          puts draining.value.squeeze
        end
      RUBY
    end
  end
end
