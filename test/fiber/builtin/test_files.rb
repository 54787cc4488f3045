# frozen_string_literal: true

require_relative "helper"
require "fcntl"
require "zlib"

class TestBuiltinSchedulerFiles < BuiltinSchedulerTest
  def with_fifos(count)
    Dir.mktmpdir { |directory| yield(*Array.new(count) { |index| "#{directory}/#{index}".tap { |path| File.mkfifo(path) } }) }
  end

  def test_opening_a_fifo
    %w[r w].permutation do |first, second|
      with_fifos(1) do |path|
        other = nil
        assert_waits(false) do
          other&.close
          [-> { File.open(path, first, &:nonblock?) }, -> { other = closing(File.open(path, second)) }]
        end
      end
    end
  end

  def test_a_hundred_fifos_in_either_order
    with_fifos(100) do |*paths|
      read = ->(path) { File.read(path).size }
      write = ->(path) { File.write(path, "x" * 100_000) }
      [read, write].permutation do |first, second|
        assert_in_fibers([100_000]) do
          early = paths.map { |path| start { first.call(path) } }
          (paths.reverse.map { |path| start { second.call(path) }.value } + early.map(&:value)).uniq
        end
      end
    end
  end

  def test_a_fifo_as_a_childs_input
    with_fifos(1) do |path|
      assert_like_threads(true) do
        child = start { system("read line; exit", in: path) }
        File.write(path, "line\n")
        child.value
      end
    end
  end

  def test_flock
    with_file do |path|
      assert_waits([0, 0]) do
        holder, file = Array.new(2) { closing(File.open(path)) }
        holder.flock(File::LOCK_EX)
        [-> { [file.flock(File::LOCK_EX), file.flock(File::LOCK_UN)] }, -> { holder.close }]
      end
    end
  end

  def test_a_hundred_flocks
    with_file do |path|
      assert_like_threads([1]) do
        inside = 0
        Array.new(100) do
          start do
            File.open(path) do |file|
              file.flock(File::LOCK_EX)
              (inside += 1).tap { sleep(0.001) && (inside -= 1) }
            end
          end
        end.map(&:value).uniq
      end
    end
  end

  def test_closing_ends_a_wait_for_a_lock
    with_file do |path|
      closing(File.open(path)).flock(File::LOCK_EX)
      assert_like_threads(IOError) do
        file = closing(File.open(path))
        start { file.flock(File::LOCK_EX) }.tap { file.close }.value
      end
    end
  end

  def test_record_lock
    omit "struct flock is packed for 64-bit Linux" unless RUBY_PLATFORM.match?(/64-linux/)
    lock = [Fcntl::F_WRLCK, IO::SEEK_SET, 0, 0, 0].pack("ssx4qqix4")
    with_file do |path|
      assert_waits(0) do
        program = "(f = open(ARGV[0], 'w')).fcntl(#{Fcntl::F_SETLK}, #{lock.dump}.dup); puts; $>.flush; $stdin.read"
        holder = closing(IO.popen([EnvUtil.rubybin, "-e", program, path], "r+"))
        holder.gets
        [-> { File.open(path, "w") { |file| file.fcntl(Fcntl::F_SETLKW, lock.dup) } }, -> { holder.close }]
      end
    end
  end

  def test_fsync_lets_others_run
    with_file do |path|
      assert_in_fibers([0, 0, :never_parked]) do
        file = closing(File.open(path, "w"))
        %i[fsync fdatasync flush].map { |call| file.syswrite("x") && value_after_parking { file.send(call) } }
      end
    end
  end

  def test_copy_stream_between_streams
    [:itself.to_proc, method(:blocking)].each do |mode|
      assert_waits([2, "ab"]) do
        (source, feed), (sink, target) = Array.new(2) { mode.call(pipe) }
        [-> { [IO.copy_stream(source, target), sink.readpartial(9)] }, -> { feed.write("ab") && feed.close }]
      end
    end
  end

  def test_copy_stream_with_files
    content = Random.new(1).bytes(3_000_000)
    with_file(content) do |path|
      assert_like_threads([3_000_000, true, 2_000_000, true, 0, 1_000_000, true, Errno::EPIPE]) do
        source = closing(File.open(path))
        near, far = socket_pair
        reading = start { far.read(1_000_000) }
        [IO.copy_stream(path, "#{path}.copy"), File.binread("#{path}.copy") == content,
         IO.copy_stream(source, "#{path}.copy", 2_000_000, 7), File.binread("#{path}.copy") == content[7, 2_000_000], source.pos,
         IO.copy_stream(source, near, 1_000_000), reading.value == content[0, 1_000_000], far.close || outcome { IO.copy_stream(source, near) }]
      end
    end
  end

  def test_copy_stream_of_a_large_file_from_the_cache_and_from_the_disk
    content = Random.new(1).bytes(9_000_000)
    with_file(content) do |path|
      [false, true].product([-> { socket_pair }, -> { blocking(socket_pair) }, -> { pipe }]) do |evict, connect|
        assert_like_threads([5_000_000, 3, 8_999_997, 9_000_000, true]) do
          source = closing(File.open(path)).tap { |file| file.sysread(3) }
          source.fsync && source.advise(:dontneed) if evict
          far, near = connect.call
          reading = start { far.read }
          [IO.copy_stream(source, near, 5_000_000, 11), source.pos, IO.copy_stream(source, near), source.pos,
           near.close || reading.value.b == content[11, 5_000_000] + content[3..]]
        end
      end
    end
  end

  # How much a count of /proc/self/io grows during the block. See proc_pid_io(5).
  def io_count(name)
    count = -> { File.read("/proc/self/io")[/^#{name}: (\d+)/, 1].to_i }
    before = count.call
    yield
    count.call - before
  end

  def needs_io_counts = (needs_linux_calls && File.readable?("/proc/self/io")) || omit("needs /proc/self/io")

  # Through Ruby's buffer it would take 128 writes.
  def test_the_kernel_copies_a_large_file_to_a_file
    needs_io_counts
    with_file("x" * (8 << 20)) do |path|
      assert_include(1..32, scheduled { io_count(:syscw) { IO.copy_stream(path, "#{path}.copy") } })
    end
  end

  # sendfile(2) counts as writing, and send(2) does not.
  def test_the_kernel_copies_a_large_file_to_a_socket
    needs_io_counts
    { 100_000 => false, 3_000_000 => true }.each do |size, expected|
      with_file("x" * size) do |path|
        seen = scheduled do
          near, far = socket_pair
          reading = start { far.read(size).size }
          [io_count(:wchar) { IO.copy_stream(path, near) } >= size, reading.value]
        end
        assert_equal [expected, size], seen
      end
    end
  end

  def test_overrides_see_a_large_copy
    with_file("x" * 1_000_000) do |path|
      scheduler = logging_scheduler
      scheduled(scheduler) { IO.copy_stream(path, "#{path}.copy") }
      assert_equal %i[io_read io_write], scheduler.calls & %i[io_read io_write]
    end
  end

  # Asks preadv2(2) for the first byte, with RWF_NOWAIT.
  def uncached?(file)
    vector = [byte = +"-", byte.size].pack("pJ")
    EnvUtil.suppress_warning { syscall(327, file.fileno, [vector].pack("p").unpack1("J"), 1, 0, 0, 8) }
    false
  rescue SystemCallError => error
    error.is_a?(Errno::EAGAIN)
  end

  # Yields an open file, and a call that drops it from the page cache.
  def with_evictable_file
    needs_linux_calls
    omit "the number of preadv2(2) is that of x86-64" unless RUBY_PLATFORM.include?("x86_64")
    with_file(Random.new(1).bytes(1_000_000)) do |path|
      file = closing(File.open(path))
      evict = -> { file.fsync && file.advise(:dontneed) }
      omit "the file system does not tell what is cached" unless 10.times.any? { evict.call || uncached?(file) }
      yield file, evict
    end
  end

  def test_only_a_read_that_needs_the_disk_lets_others_run
    with_evictable_file do |file, evict|
      seen = scheduled do
        parks = -> { start { file.pread(1_000_000, 0) }.then { |reading| !reading.done?.tap { reading.value } } }
        [100.times.any? { evict.call || parks.call }, 100.times.all? { parks.call }]
      end
      assert_equal [true, false], seen
    end
  end

  def test_a_copy_that_needs_the_disk_lets_others_run
    with_evictable_file do |file, evict|
      seen = scheduled do
        near, far = socket_pair
        parks = lambda do
          copying = start { IO.copy_stream(file, near, 300_000, 0) }
          (!far.wait_readable(0)).tap { far.read(300_000) && copying.value }
        end
        [100.times.any? { evict.call || parks.call }, 100.times.all? { parks.call }]
      end
      assert_equal [true, false], seen
    end
  end

  def test_copy_stream_appends_a_large_file
    with_file("x" * 1_000_000) do |path|
      assert_like_threads([1_000_000, 1_000_004]) do
        File.write("#{path}.copy", "head")
        [File.open("#{path}.copy", "a") { |file| IO.copy_stream(path, file) }, File.size("#{path}.copy")]
      end
    end
  end

  def test_copy_stream_stops_where_the_file_ended
    omit "only there does Ruby's own stop" unless RUBY_PLATFORM.include?("linux")
    [100_000, 1_000_000].each do |size|
      with_file do |path|
        assert_like_threads([size, size * 2]) do
          File.write(path, "x" * size)
          [File.open(path, "r+") { |file| file.seek(0, :END) && Timeout.timeout(5) { IO.copy_stream(path, file) } }, File.size(path)]
        end
      end
    end
  end

  def test_closing_the_source_of_a_copy_never_copies_its_successor
    with_file("x" * 20_000_000) do |path|
      File.write("#{path}.other", "y" * 20_000_000)
      seen = scheduled do
        Array.new(10) do
          source = File.open(path)
          copying = start { IO.copy_stream(source, "#{path}.copy") }
          source.close
          File.open("#{path}.other") { [copying.value, File.binread("#{path}.copy").count("y")] }
        end
      end
      assert_equal [], seen - [[IOError, 0], [20_000_000, 0]]
    end
  end

  def test_only_large_zlib_calls_are_offloaded
    text = Random.new(1).bytes(8_000_000)
    scheduler = logging_scheduler
    scheduled(scheduler) { Zlib.inflate(Zlib.deflate("small")) }
    assert_not_include scheduler.calls, :blocking_operation_wait
    scheduler = logging_scheduler
    scheduled(scheduler) { Zlib.deflate(text) }
    assert_include scheduler.calls, :blocking_operation_wait
    assert_in_fibers([Timeout::Error, true]) do
      [outcome { Timeout.timeout(0.001) { 100.times { Zlib::Deflate.new.deflate(text) } } }, Zlib.inflate(Zlib.deflate(text)) == text]
    end
  end

  def test_cancelled_copy_leaves_the_file_after_the_last_byte_sent
    with_file("x" * 2_000_000) do |path|
      assert_in_fibers([Timeout::Error, 0]) do
        near, far = socket_pair
        near.setsockopt(:SOCKET, :SNDBUF, 9000)
        source = closing(File.open(path))
        cancelled = outcome { Timeout.timeout(0.02) { IO.copy_stream(source, near) } }
        near.close
        [cancelled, source.pos - far.read.size]
      end
    end
  end

  def test_open_file_description_lock
    omit "needs 64-bit Linux" unless RUBY_PLATFORM.match?(/64-linux/)
    lock = ->(file, type) { file.fcntl(38, [type].pack("sx30")) } # F_OFD_SETLKW
    with_file do |path|
      assert_waits(0) do
        owner, other = closing([File.open(path, "w"), File.open(path, "w")])
        lock.call(owner, 1)
        [-> { lock.call(other, 1).tap { other.close } }, -> { owner.close }]
      end
    end
  end

  def test_lingering_close_lets_the_peer_read
    assert_like_threads(true) do
      server = tcp_server
      near, far = closing([TCPSocket.new("127.0.0.1", server.addr[1]), server.accept])
      size = fill(near)
      near.setsockopt(Socket::Option.linger(true, 600))
      reader = start { sleep(0.02) && far.read.size }
      near.close
      reader.value == size
    end
  end

  def test_alias_of_a_file_that_has_become_a_pipe
    with_file do |path|
      assert_like_threads([200_000, 200_000]) do
        reader, writer = blocking(pipe)
        file = closing(File.open(path, "w"))
        other = IO.for_fd(file.fileno, autoclose: false).tap { |io| io.syswrite("x") }
        file.reopen(writer)
        [start { other.syswrite("x" * 200_000) }, start { reader.read(200_000).size }].map(&:value)
      end
    end
  end

  def test_terminal_read_that_times_out_by_itself
    require "io/console"
    require "pty"
    assert_like_threads(nil) { blocking(closing(PTY.open)).last.getch(min: 0, time: 0.1) }
  end

  def test_background_job_stops_when_it_reads_the_terminal
    assert_program <<~RUBY, ["TTIN"]
      require "pty"
      job = "Fiber.set_scheduler(:builtin); Fiber.schedule { gets }"
      shell = "pid = spawn(*ARGV, pgroup: true); puts Signal.signame(Process.wait2(pid, Process::WUNTRACED)[1].stopsig); Process.kill(9, pid)"
      output, input, pid = PTY.spawn(#{EnvUtil.rubybin.dump}, "-e", shell, "--", #{EnvUtil.rubybin.dump}, "-e", job)
      input.puts "line"
      puts output.each_line.find { |line| !line.include?("line") }.chomp
      Process.wait(pid)
    RUBY
  end

  def test_an_early_zero_from_the_kernel_is_not_the_end_of_a_file
    needs_fake_calls
    with_file("line\n" * 20_000) do |path|
      assert_program_like_threads(<<~RUBY, %w[100000] * 8)
        require "-test-/builtin_scheduler"
        Bug::Scheduler.fake_early_eof
        path = #{path.dump}
        p File.read(path).size, File.binread(path).size, File.readlines(path).join.size, IO.copy_stream(path, UNIXSocket.pair.tap { $keep = it }.first)
        File.open(path) { |file| p file.pread(100_000, 0).size, IO::Buffer.new(100_000).pread(file, 0, 100_000), file.sysread(100_000).size }
        File.open(path) { |file| p IO::Buffer.new(100_000).read(file, 100_000) }
      RUBY
    end
  end

  # A file system that answers only while another thread of its client runs.
  def test_a_slow_mount_freezes_no_other_thread
    sandbox = %w[unshare --map-root-user --mount]
    Dir.mktmpdir do |directory|
      command = [*sandbox, "timeout", "-s", "KILL", "100", EnvUtil.rubybin, "#{__dir__}/slow_mount.rb", directory]
      omit "needs unshare(1), namespaces and FUSE" unless system(*command, "probe", err: File::NULL)

      threads, fibers = %w[threads fibers].map { |mode| IO.popen([*command, mode], err: %i[child out]) { |io| io.readlines(chomp: true) } }
      assert_equal ["read: 4 []", "binread: 4 []", "open: 4 []", "pread: 4 []", "write: 4 []", "flock: 0 []", "fsync: 0 []", "copy: 4 []"], threads
      assert_equal threads, fibers
    end
  end
end
