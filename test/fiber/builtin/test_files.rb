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
        holder = closing(IO.popen([EnvUtil.rubybin, "-e", "(f = open(ARGV[0], 'w')).fcntl(#{Fcntl::F_SETLK}, #{lock.dump}.dup); puts; $>.flush; $stdin.read", path], "r+"))
        holder.gets
        [-> { File.open(path, "w") { |file| file.fcntl(Fcntl::F_SETLKW, lock.dup) } }, -> { holder.close }]
      end
    end
  end

  def test_fsync_lets_others_run
    with_file do |path|
      assert_in_fibers([[0, true]] * 2) do
        %i[fsync fdatasync].map do |call|
          ticker = start { sleep 0 }
          File.open(path, "w") { |file| [20.times.map { file.syswrite("x") && file.send(call) }.max, ticker.done?] }
        end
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

  def test_only_large_zlib_calls_are_offloaded
    text = Random.new(1).bytes(8_000_000)
    scheduler = logging_scheduler
    scheduled(scheduler) { Zlib.inflate(Zlib.deflate("small")) }
    assert_not_include scheduler.calls, :blocking_operation_wait
    assert_in_fibers([Timeout::Error, true]) do
      [outcome { Timeout.timeout(0.001) { 100.times { Zlib::Deflate.new.deflate(text) } } }, Zlib.inflate(Zlib.deflate(text)) == text]
    end
  end
end
